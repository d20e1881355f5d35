//! The datagrams that wait for one endpoint, having arrived at another process or worker.

use std::{io::IoSliceMut, sync::Mutex, task::Waker};

use qxdp_udp::{
    RecvMeta,
    internal::{DatagramQueue, lock},
};

#[derive(Default)]
pub(super) struct Inbox {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    datagrams: DatagramQueue<RecvMeta>,
    reader: Option<Waker>,
}

impl State {
    fn wake_reader(&self) {
        if let Some(reader) = &self.reader {
            reader.wake_by_ref();
        }
    }
}

impl Inbox {
    /// Returns whether there was room.
    pub(super) fn push(&self, meta: RecvMeta, payload: &[u8]) -> bool {
        let mut state = lock(&self.state);
        let has_room = state.datagrams.push(meta, payload);
        state.wake_reader();
        has_room
    }

    /// Fills some buffers and returns how many. `reader` is woken by every later arrival.
    pub(super) fn take(
        &self,
        reader: &Waker,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> usize {
        let mut state = lock(&self.state);
        state.reader.get_or_insert_with(|| reader.clone()).clone_from(reader);
        let mut filled = 0;
        for (buffer, meta) in buffers.iter_mut().zip(meta) {
            let Some((next, payload)) = state.datagrams.pop() else {
                break;
            };
            let len = payload.len().min(buffer.len());
            buffer[..len].copy_from_slice(&payload[..len]);
            *meta = next;
            meta.len = len;
            meta.stride = len.max(1);
            filled += 1;
        }
        filled
    }

    pub(super) fn wake(&self) {
        lock(&self.state).wake_reader();
    }
}
