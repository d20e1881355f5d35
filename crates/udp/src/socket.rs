//! The socket that callers hold, and all that is beneath it.

mod builder;
mod companion;
mod payloads;
mod receive;
mod send;
mod sender;
mod slots;
mod state;
mod transmit;
mod udp;
mod waiters;

pub use builder::SocketBuilder;
pub use sender::Sender;
pub use transmit::{RecvMeta, Transmit};
pub use udp::UdpSocket;
