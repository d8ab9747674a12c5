//! The text of the files that users hand us.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{Encoding, UTF_8};

/// Reads UTF-8, or UTF-16 with a byte-order mark, of at most this many mebibytes.
pub fn read(from: impl Read, mebibytes: u64) -> Result<String> {
    let mut bytes = Vec::new();
    from.take((mebibytes << 20) + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= mebibytes << 20, "it is larger than {mebibytes} MiB");
    let (encoding, mark) = Encoding::for_bom(&bytes).unwrap_or((UTF_8, 0));
    if encoding != UTF_8 {
        let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark..]);
        return text.map(Into::into).context("it is not valid UTF-16");
    }
    bytes.drain(..mark);
    let (bytes, valid) = match String::from_utf8(bytes) {
        Ok(text) => match text.find('\0') {
            None => return Ok(text),
            Some(at) => (text.into_bytes(), at),
        },
        Err(error) => {
            let valid = error.utf8_error().valid_up_to();
            (error.into_bytes(), valid)
        }
    };
    let line = bytes[..valid].split(|byte| *byte == b'\n').count();
    bail!("line {line} is not UTF-8 text (save the file as UTF-8)")
}
