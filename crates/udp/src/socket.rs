//! The socket that callers hold.

mod builder;
mod sender;
mod udp;

pub use builder::SocketBuilder;
pub use sender::Sender;
pub use udp::UdpSocket;
