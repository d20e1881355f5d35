//! The raw system calls that measuring needs.

mod batch;
mod calls;
mod counter;
mod packet;
mod process;

pub(crate) use batch::{BATCH, receive_batch, send_batch};
pub(crate) use calls::system_calls;
pub(crate) use counter::{CoreCounter, Event};
pub(crate) use packet::{FrameCounter, ipv4_frames};
pub(crate) use process::{
    cpu_seconds_of_process, enlarge_pipe, enlarge_receive_buffers, peak_resident_mib,
    run_queue_seconds, sleeps,
};
