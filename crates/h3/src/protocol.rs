//! HTTP/3 on quinn's streams (RFC 9114), for the server and the client alike.
//!
//! It has no server push and no dynamic table, neither of which a peer may use unless we allow it.

mod code;
pub(crate) mod control;
mod fault;
pub(crate) mod frames;
pub(crate) mod head;
mod huffman;
mod message;
mod qpack;
mod reader;
mod static_table;

pub(crate) use code::{Code, Violation};
pub(crate) use fault::Fault;
pub(crate) use message::MessageReader;
