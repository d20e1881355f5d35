//! Our TCP on real links, with the kernel's at the other end.

#![cfg(target_os = "linux")]

mod hosts;
mod policies;
mod ports;
mod rig;
mod streams;
