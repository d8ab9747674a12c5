//! The result of each step that opens a flow.

use lb_common::Counter;

use crate::sys::global::Output;

/// What became of a packet that may begin a flow.
#[derive(Clone, Copy)]
pub enum Outcome {
    NotOurs,
    /// The flow is in the table.
    Opened,
    Refused(Counter),
}

impl Output for Outcome {
    #[inline(always)]
    fn into_raw(self) -> i32 {
        match self {
            Self::NotOurs => 0,
            Self::Opened => 1,
            Self::Refused(reason) => 2 + reason as i32,
        }
    }

    #[inline(always)]
    unsafe fn from_raw(raw: i32) -> Self {
        match raw {
            0 => Self::NotOurs,
            1 => Self::Opened,
            // SAFETY: the rest was a counter.
            _ => Self::Refused(unsafe { core::mem::transmute::<i32, Counter>(raw - 2) }),
        }
    }
}
