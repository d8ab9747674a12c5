//! One line of `status`. The field names are the JSON that scripts rely on.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    Zone,
    Node,
    Service,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum State {
    Dark,
    Silent,
    Stale,
    /// `lbctl check` fails.
    Failed,
    Failing,
    Lossy,
    Slow,
}

impl State {
    pub(crate) fn word(self) -> String {
        format!("{self:?}").to_uppercase()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct Problem {
    pub kind: Kind,
    pub name: String,
    pub state: State,
    pub detail: String,
}

impl Problem {
    pub(super) fn new(kind: Kind, name: &str, state: State, detail: String) -> Self {
        Self { kind, name: name.into(), state, detail }
    }

    pub(crate) fn subject(&self) -> String {
        match self.kind {
            Kind::Zone => format!("zone {}", self.name),
            Kind::Node => format!("node {}", self.name),
            Kind::Service => self.name.clone(),
        }
    }
}
