//! The socket on real links. The oracle is a kernel UDP socket in the same place.

mod calls;
mod devices;
mod differential;
mod filter;
mod frames;
mod netfilter;
mod overload;
mod packets;
mod paths;
mod rig;
