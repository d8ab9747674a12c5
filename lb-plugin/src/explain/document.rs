//! A file's YAML or JSON, in a small part of the memory that `serde_json::Value` would take.

use std::{cell::Cell, collections::HashSet, fmt};

use lb_core::text::excerpt;
use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor},
};
use serde_json::Value;

/// Keys count as values. kubectl's YAML has fewer than this in a file of the largest size.
pub(super) const MOST_VALUES: usize = 6_000_000;
/// In one object that is read. The API server stores none with so many.
const MOST_IN_OBJECT: usize = 400_000;

/// A step on the way to a part of a document.
#[derive(Clone, Debug)]
pub(crate) enum Step {
    Key(String),
    Index(usize),
}

/// What is wrong with a document, and where in it.
pub(crate) struct Fault {
    pub path: Vec<Step>,
    pub cause: String,
}

impl Fault {
    pub(crate) fn here(cause: impl Into<String>) -> Self {
        Self { path: Vec::new(), cause: cause.into() }
    }

    pub(crate) fn repeated(key: &str) -> Self {
        Self::here(format!("duplicate mapping key: {}", excerpt(key))).under(Step::Key(key.into()))
    }

    pub(crate) fn under(mut self, step: Step) -> Self {
        self.path.insert(0, step);
        self
    }
}

pub(super) enum Node {
    Scalar(Value),
    List(Box<[Self]>),
    /// A key may come twice.
    Mapping(Box<[(Box<str>, Self)]>),
}

impl Node {
    /// Each value of a key, if this is a mapping.
    pub(super) fn all(&self, key: &str) -> impl DoubleEndedIterator<Item = &Self> {
        let entries = if let Self::Mapping(entries) = self { &entries[..] } else { &[] };
        entries.iter().filter(move |it| *it.0 == *key).map(|it| &it.1)
    }

    /// The last value of a key, unless that is null.
    pub(super) fn get(&self, key: &str) -> Option<&Self> {
        self.all(key).next_back().filter(|it| !matches!(it, Self::Scalar(Value::Null)))
    }

    pub(super) fn text(&self, key: &str) -> Option<&str> {
        if let Self::Scalar(value) = self.get(key)? { value.as_str() } else { None }
    }

    /// Refuses a key that comes twice, as one of its values would be hidden.
    pub(super) fn to_object(&self) -> Result<Value, Fault> {
        if self.size() > MOST_IN_OBJECT {
            return Err(Fault::here(format!("this object has more than {MOST_IN_OBJECT} values")));
        }
        self.to_value()
    }

    fn size(&self) -> usize {
        1 + match self {
            Self::Scalar(_) => 0,
            Self::List(items) => items.iter().map(Self::size).sum(),
            Self::Mapping(entries) => entries.iter().map(|it| 1 + it.1.size()).sum(),
        }
    }

    fn to_value(&self) -> Result<Value, Fault> {
        match self {
            Self::Scalar(value) => Ok(value.clone()),
            Self::List(items) => {
                let item = |(index, it): (_, &Self)| {
                    it.to_value().map_err(|fault| fault.under(Step::Index(index)))
                };
                items.iter().enumerate().map(item).collect()
            }
            Self::Mapping(entries) => {
                let mut seen = HashSet::new();
                if let Some((key, _)) = entries.iter().find(|it| !seen.insert(&it.0)) {
                    return Err(Fault::repeated(key));
                }
                let entry = |(key, it): &(Box<str>, Self)| {
                    let value = it.to_value().map_err(|it| it.under(Step::Key(key.to_string())));
                    Ok((key.to_string(), value?))
                };
                entries.iter().map(entry).collect()
            }
        }
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Reader(&Cell::new(0)).deserialize(deserializer)
    }
}

/// Counts the values of a document, which serde_json has no limit for.
#[derive(Clone, Copy)]
struct Reader<'a>(&'a Cell<usize>);

impl<'de> DeserializeSeed<'de> for Reader<'_> {
    type Value = Node;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Node, D::Error> {
        self.0.update(|count| count + 1);
        if self.0.get() > MOST_VALUES {
            return Err(de::Error::custom(format_args!("more than {MOST_VALUES} values")));
        }
        deserializer.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($visit:ident($type:ty),)*) => {$(
        fn $visit<E>(self, value: $type) -> Result<Node, E> {
            Ok(Node::Scalar(value.into()))
        }
    )*};
}

impl<'de> Visitor<'de> for Reader<'_> {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    scalars! { visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str), }

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Scalar(Value::Null))
    }

    fn visit_none<E: de::Error>(self) -> Result<Node, E> {
        self.visit_unit()
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut from: A) -> Result<Node, A::Error> {
        let items = std::iter::from_fn(|| from.next_element_seed(self).transpose());
        items.collect::<Result<_, _>>().map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut from: A) -> Result<Node, A::Error> {
        let mut entries = Vec::new();
        while let Some(key) = from.next_key()? {
            self.0.update(|count| count + 1);
            entries.push((key, from.next_value_seed(self)?));
        }
        Ok(Node::Mapping(entries.into()))
    }
}
