//! The line that a part of a document is on. The text is read again for that, only after a fault.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_saphyr::Spanned;

use super::{document::Step, yaml};

/// The line of what `path` leads to in a document, or of as much of the way as can be followed.
pub(super) fn find(text: &str, document: usize, path: &[Step]) -> u64 {
    let documents: Vec<Located> = yaml::documents(text).unwrap_or_default();
    let Some(mut at) = documents.get(document) else { return 1 };
    for step in path {
        let inner = match step {
            Step::Key(wanted) => at.parts.iter().rfind(|(key, _)| **key == **wanted),
            Step::Index(index) => at.parts.get(*index),
        };
        let Some((_, inner)) = inner else { break };
        at = inner;
    }
    at.line.max(1)
}

/// A value's line, and its parts. The items of a list have empty keys.
#[derive(Deserialize)]
#[serde(from = "Spanned<Shape>")]
struct Located {
    line: u64,
    parts: Box<[(Box<str>, Self)]>,
}

impl From<Spanned<Shape>> for Located {
    fn from(shape: Spanned<Shape>) -> Self {
        Self { line: shape.referenced.line(), parts: shape.value.0.into() }
    }
}

#[derive(Default)]
struct Shape(Vec<(Box<str>, Located)>);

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
            self.0.push((Box::default(), item));
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some(entry) = entries.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}
