//! How much stack the kernel programs take, counted as the strictest supported verifier counts it.
//! Newer kernels round less, so without this only a virtual machine would tell.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result, ensure};
use object::{
    File, Object, ObjectSection, ObjectSymbol, RelocationTarget, SectionIndex, SymbolKind,
};

/// What the verifier allows a chain of calls.
const LIMIT: u64 = 512;
/// Linux 6.1 rounds each function's frame up to this.
const GRAIN: u64 = 32;

const INSTRUCTION: usize = 8;
const FRAME_POINTER: u8 = 10;
const CLASS: u8 = 7;
const LOAD: u8 = 1;
const STORE_IMMEDIATE: u8 = 2;
const STORE: u8 = 3;
const ADD_IMMEDIATE: u8 = 0x07;
const LOAD_ADDRESS: u8 = 0x18;
const CALL: u8 = 0x85;
const MOVE: u8 = 0xbf;
/// In a call's source register, says that the target is a function and not a helper.
const TO_FUNCTION: u8 = 1;

/// A section, and an offset in it.
type Place = (usize, u64);

struct Function {
    name: String,
    frame: u64,
    /// The functions that it calls, or hands to a helper that does.
    calls: Vec<Place>,
}

fn functions(file: &File) -> Result<BTreeMap<Place, Function>> {
    let mut all = BTreeMap::new();
    for symbol in file.symbols().filter(|it| it.kind() == SymbolKind::Text) {
        let SectionIndex(index) = symbol.section_index().context("a function has no section")?;
        let section = file.section_by_index(SectionIndex(index))?;
        let relocations: BTreeMap<_, _> = section.relocations().collect();
        let code = section.data_range(symbol.address(), symbol.size())?.context("no code")?;
        let (mut lowest, mut calls, mut copy_of_frame) = (0, Vec::new(), None);
        let places = (symbol.address()..).step_by(INSTRUCTION);
        for (at, bytes) in places.zip(code.as_chunks::<INSTRUCTION>().0) {
            let [opcode, registers, low, high, immediate @ ..] = *bytes;
            let (to, from) = (registers & 15, registers >> 4);
            let offset = i64::from(i16::from_le_bytes([low, high]));
            let immediate = i64::from(i32::from_le_bytes(immediate));
            let base = match relocations.get(&at).map(object::Relocation::target) {
                Some(RelocationTarget::Symbol(target)) => {
                    let target = file.symbol_by_index(target)?;
                    target.section_index().map(|section| (section.0, target.address()))
                }
                _ => None,
            };
            match (opcode, opcode & CLASS) {
                (_, LOAD) if from == FRAME_POINTER => lowest = lowest.min(offset),
                (_, STORE | STORE_IMMEDIATE) if to == FRAME_POINTER => lowest = lowest.min(offset),
                (MOVE, _) if from == FRAME_POINTER => copy_of_frame = Some(to),
                (ADD_IMMEDIATE, _) if copy_of_frame == Some(to) => {
                    (lowest, copy_of_frame) = (lowest.min(immediate), None);
                }
                (CALL, _) if from == TO_FUNCTION => {
                    let (section, start) = base.unwrap_or((index, at));
                    calls.push((section, start.wrapping_add_signed((immediate + 1) * 8)));
                }
                (LOAD_ADDRESS, _) => calls.extend(
                    base.map(|(section, start)| (section, start.wrapping_add_signed(immediate))),
                ),
                _ => {}
            }
        }
        let name = format!("{:#}", rustc_demangle::demangle(symbol.name()?));
        let frame = lowest.unsigned_abs().max(1).next_multiple_of(GRAIN);
        all.insert((index, symbol.address()), Function { name, frame, calls });
    }
    Ok(all)
}

fn depth(chain: &[&Function]) -> u64 {
    chain.iter().map(|it| it.frame).sum()
}

/// The verifier forbids recursion, so this ends.
fn deepest<'a>(all: &'a BTreeMap<Place, Function>, from: &'a Function) -> Vec<&'a Function> {
    let chains = from.calls.iter().filter_map(|it| all.get(it)).map(|next| deepest(all, next));
    [vec![from], chains.max_by_key(|chain| depth(chain)).unwrap_or_default()].concat()
}

/// Prints the deepest chain of calls in an object, and fails if it would not load.
pub(super) fn check(object: &Path) -> Result<()> {
    let bytes = fs::read(object).with_context(|| format!("cannot read {}", object.display()))?;
    let all = functions(&File::parse(&*bytes)?)?;
    let chains = all.values().map(|function| deepest(&all, function));
    let chain = chains.max_by_key(|chain| depth(chain)).context("the object has no functions")?;
    let frames: Vec<_> = chain.iter().map(|it| format!("{} ({})", it.name, it.frame)).collect();
    let report = format!("{} of {LIMIT} bytes of stack: {}", depth(&chain), frames.join(" > "));
    ensure!(depth(&chain) <= LIMIT, "Linux 6.1 would refuse the programs, which take {report}");
    eprintln!("The programs take {report}");
    Ok(())
}
