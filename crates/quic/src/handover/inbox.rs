//! The datagrams that wait for one endpoint, having arrived at another process or worker.

use std::{
    collections::VecDeque,
    io::IoSliceMut,
    sync::{Mutex, MutexGuard, PoisonError},
    task::Waker,
};

use qxdp_udp::RecvMeta;

const MAX_DATAGRAMS: usize = 4096;
const MAX_BYTES: usize = 2 << 20;

#[derive(Default)]
pub(super) struct Inbox {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    datagrams: VecDeque<(RecvMeta, Vec<u8>)>,
    bytes: usize,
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
    pub(super) fn push(&self, meta: RecvMeta, payload: Vec<u8>) -> bool {
        let mut state = self.lock();
        if state.datagrams.len() >= MAX_DATAGRAMS || state.bytes + payload.len() > MAX_BYTES {
            return false;
        }
        state.bytes += payload.len();
        state.datagrams.push_back((meta, payload));
        state.wake_reader();
        true
    }

    /// Fills some buffers and returns how many. `reader` is woken by every later arrival.
    pub(super) fn take(
        &self,
        reader: &Waker,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> usize {
        let mut state = self.lock();
        state.reader.get_or_insert_with(|| reader.clone()).clone_from(reader);
        let mut filled = 0;
        for (buffer, meta) in buffers.iter_mut().zip(meta) {
            let Some((next, payload)) = state.datagrams.pop_front() else {
                break;
            };
            state.bytes -= payload.len();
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
        self.lock().wake_reader();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_inbox_is_bounded_in_datagrams_and_in_bytes_and_reading_makes_room() {
        for (len, room) in [(1, MAX_DATAGRAMS), (1 << 15, 64)] {
            let inbox = Inbox::default();
            let fill =
                || (0..9000).filter(|_| inbox.push(RecvMeta::default(), vec![7; len])).count();
            assert_eq!(fill(), room);
            let mut buffer = vec![0; len];
            let mut meta = [RecvMeta::default()];
            assert_eq!(
                inbox.take(Waker::noop(), &mut [IoSliceMut::new(&mut buffer)], &mut meta),
                1
            );
            assert_eq!((meta[0].len, buffer[len - 1], fill()), (len, 7, 1));
        }
    }
}
