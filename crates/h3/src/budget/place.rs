//! A response's place in the budget, and the chunks that keep it.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use bytes::Bytes;

use super::{Account, Charge};

/// A response's own charge, which lasts until the transport has let go of its last chunk.
pub(crate) struct Place {
    charge: Charge,
    released: AtomicU64,
}

impl Place {
    pub(crate) fn new(charge: Charge) -> Arc<Self> {
        Arc::new(Self { charge, released: AtomicU64::new(0) })
    }

    pub(crate) fn account(&self) -> &Arc<Account> {
        self.charge.account()
    }

    /// Makes `data` a chunk of this response, which holds `charge` for as long as any of it lives.
    pub(crate) fn chunk(
        self: &Arc<Self>,
        data: impl AsRef<[u8]> + Send + 'static,
        charge: Option<Charge>,
    ) -> Bytes {
        self.account().chunks.fetch_add(1, Relaxed);
        Bytes::from_owner(Chunk { data, place: self.clone(), _charge: charge })
    }

    /// The bytes of the chunks that are gone. quinn keeps each until it is acknowledged.
    pub(crate) fn released(&self) -> u64 {
        self.released.load(Relaxed)
    }
}

struct Chunk<T: AsRef<[u8]>> {
    data: T,
    place: Arc<Place>,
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
        self.place.released.fetch_add(len as u64, Relaxed);
        self.place.account().chunks.fetch_sub(1, Relaxed);
        self.place.account().note_taken(len);
    }
}
