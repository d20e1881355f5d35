//! HTTP/3 on quinn's streams (RFC 9114), for the server and the client alike.
//!
//! It has no server push and no dynamic table, neither of which a peer may use unless we allow it.
//!
//! `frames`, `qpack`, `huffman`, `instructions`, `head` and `priority` work on bytes, and do no
//! I/O. `reader` feeds them from a quinn stream, for `message` on a request's stream and for
//! `control` on the unidirectional ones.

mod code;
pub(crate) mod control;
mod fault;
pub(crate) mod frames;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
pub(crate) mod head;
mod huffman;
mod instructions;
mod message;
mod priority;
mod qpack;
mod reader;
mod static_table;

pub(crate) use code::{Code, Violation};
pub(crate) use fault::Fault;
pub(crate) use message::MessageReader;
pub(crate) use priority::Priority;
