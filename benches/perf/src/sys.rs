//! The raw system calls that measuring needs.

mod batch;
mod calls;
mod clock;
mod counter;
mod packet;
mod pipe;

pub(crate) use batch::{BATCH, receive_batch, send_batch};
pub(crate) use calls::{sleeps_and_peak_memory, system_calls};
pub(crate) use clock::cpu_seconds_of_process;
pub(crate) use counter::CoreCounter;
pub(crate) use packet::{FrameCounter, ipv4_frames};
pub(crate) use pipe::enlarge_pipe;
