//! YAML within limits, and the line that a part of it is on.

use std::{collections::HashSet, fmt};

use anyhow::{Result, anyhow};
use lb_core::text::printable;
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, MapAccess, SeqAccess, Visitor},
};
use serde_saphyr::{DuplicateKeyPolicy, Spanned};

/// serde_json's limit too.
const MAX_DEPTH: usize = 127;
/// The values that aliases may stand for, in all.
const MAX_ALIASED: usize = 100_000;
/// All text, with aliases written out.
const MAX_TEXT: usize = 128 << 20;

pub fn too_deep() -> String {
    format!("it nests deeper than {MAX_DEPTH} levels")
}

#[derive(Clone, Copy)]
pub enum Keys {
    Unique,
    Repeatable,
}

/// The documents that are not empty.
pub fn documents<T: DeserializeOwned>(text: &str, keys: Keys) -> Result<Vec<T>> {
    let mut options = serde_saphyr::options! {
        with_snippet: false,
        emit_comments: false,
        duplicate_keys: match keys {
            Keys::Unique => DuplicateKeyPolicy::Error,
            Keys::Repeatable => DuplicateKeyPolicy::PassThrough,
        },
        leading_zero_numbers_as_strings: true,
        // The size of the file bounds these.
        budget: serde_saphyr::budget! {
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_documents: usize::MAX,
            max_depth: MAX_DEPTH,
            max_total_scalar_bytes: MAX_TEXT,
            max_aliases: MAX_ALIASED,
            enforce_alias_anchor_ratio: false,
        },
    };
    options.alias_limits.max_total_replayed_events = MAX_ALIASED;
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        let line = error.location().map_or(1, |it| it.line());
        anyhow!("line {line}: {}", printable(&cause(&error)))
    })
}

fn cause(error: &serde_saphyr::Error) -> String {
    let text = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
    let text = text.split(" at line ").next().unwrap_or(&text);
    let raw = format!("{error:?}");
    if raw.contains("Depth {") || raw.contains("recursion limit") {
        too_deep()
    } else if ["AliasReplay", "Aliases {", "ScalarBytes {", "alias replay"]
        .iter()
        .any(|it| raw.contains(it))
    {
        format!("its aliases stand for more than {MAX_ALIASED} values or {} MiB", MAX_TEXT >> 20)
    } else {
        text.into()
    }
}

/// A step on the way to a part of a document.
#[derive(Clone, Debug)]
pub enum Step {
    Key(String),
    Index(usize),
}

/// The line of what `path` leads to in a document, or of as much of the way as can be followed.
pub fn find(text: &str, document: usize, path: &[Step]) -> usize {
    let documents: Vec<Spanned<Shape>> = documents(text, Keys::Repeatable).unwrap_or_default();
    let Some(mut at) = documents.get(document) else { return 1 };
    for step in path {
        let inner = match step {
            Step::Key(wanted) => at.value.0.iter().rfind(|(key, _)| key.as_ref() == Some(wanted)),
            Step::Index(index) => at.value.0.get(*index),
        };
        let Some((_, inner)) = inner else { break };
        at = inner;
    }
    line(at)
}

fn line(of: &Spanned<Shape>) -> usize {
    of.referenced.line().try_into().unwrap_or(usize::MAX).max(1)
}

/// A key that its mapping has had before.
pub struct Repeat {
    pub document: usize,
    /// The way to the mapping.
    pub path: Vec<Step>,
    pub key: String,
    pub line: usize,
}

pub fn repeats(text: &str) -> Result<Vec<Repeat>> {
    fn search(shape: &Shape, document: usize, path: &mut Vec<Step>, found: &mut Vec<Repeat>) {
        let mut seen = HashSet::new();
        for (index, (key, part)) in shape.0.iter().enumerate() {
            if let Some(key) = key.as_ref().filter(|key| !seen.insert(*key)) {
                found.push(Repeat {
                    document,
                    path: path.clone(),
                    key: key.clone(),
                    line: line(part),
                });
            }
            path.push(key.clone().map_or(Step::Index(index), Step::Key));
            search(&part.value, document, path, found);
            path.pop();
        }
    }
    let mut found = Vec::new();
    for (index, shape) in documents::<Shape>(text, Keys::Repeatable)?.iter().enumerate() {
        search(shape, index, &mut Vec::new(), &mut found);
    }
    Ok(found)
}

/// The parts of a value, with their keys if they have any.
#[derive(Default)]
struct Shape(Vec<(Option<String>, Spanned<Self>)>);

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

macro_rules! has_no_parts {
    ($($visit:ident($($type:ty)?),)*) => {$(
        fn $visit<E>(self $(, _: $type)?) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> Visitor<'de> for Shape {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    has_no_parts! {
        visit_unit(), visit_none(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str),
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element()? {
            self.0.push((None, item));
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = entries.next_entry()? {
            self.0.push((Some(key), value));
        }
        Ok(self)
    }
}
