//! Our TCP on real links, with the kernel's at the other end.

#![cfg(target_os = "linux")]

mod hosts;
mod ports;
mod rig;
mod streams;
