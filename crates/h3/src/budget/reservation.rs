//! A response's own charge, and the chunks that keep it.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use bytes::Bytes;

use super::{Account, Charge};

/// A response's own charge, which lasts until the transport has dropped the response's last chunk.
///
/// quinn keeps each chunk until the client has acknowledged it. So the budget counts memory that is
/// really held, even after the response's task has ended.
pub(crate) struct Reservation {
    charge: Charge,
    released_bytes: AtomicU64,
}

impl Reservation {
    pub(crate) fn new(charge: Charge) -> Arc<Self> {
        Arc::new(Self { charge, released_bytes: AtomicU64::new(0) })
    }

    pub(crate) fn account(&self) -> &Arc<Account> {
        self.charge.account()
    }

    /// Makes `data` a chunk of this response. `charge` is held for as long as any slice of it
    /// lives.
    pub(crate) fn chunk(
        self: &Arc<Self>,
        data: impl AsRef<[u8]> + Send + 'static,
        charge: Option<Charge>,
    ) -> Bytes {
        self.account().activity.begin_chunk();
        Bytes::from_owner(Chunk { data, reservation: self.clone(), _charge: charge })
    }

    /// The total length of the chunks that the transport has dropped.
    pub(crate) fn released_bytes(&self) -> u64 {
        self.released_bytes.load(Relaxed)
    }
}

struct Chunk<T: AsRef<[u8]>> {
    data: T,
    reservation: Arc<Reservation>,
    _charge: Option<Charge>,
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for Chunk<T> {
    fn as_ref(&self) -> &[u8] {
        self.data.as_ref()
    }
}

impl<T: AsRef<[u8]>> Drop for Chunk<T> {
    fn drop(&mut self) {
        let len = self.data.as_ref().len();
        self.reservation.released_bytes.fetch_add(len as u64, Relaxed);
        self.reservation.account().end_chunk(len);
    }
}
