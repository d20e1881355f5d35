//! Taking memory and descriptors from the budget, and giving them back.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{sync::OwnedSemaphorePermit, time::sleep};

use super::{Account, Ceiling};

/// A connection with fewer responses than this, or less memory, asks for little.
const FEW_RESPONSES: usize = 4;
const LITTLE_MEMORY: usize = 512 << 10;
/// The memory of one connection's requests that wait for a place.
const MAX_WAITING: usize = 128 << 10;

impl Account {
    /// Takes `memory` and a descriptor for a new response, if there is room.
    pub(crate) fn try_admit(self: &Arc<Self>, memory: usize) -> Option<Charge> {
        let ceiling = match self.responses() {
            0 => Ceiling::FIRST,
            1..FEW_RESPONSES => Ceiling::MODEST,
            _ => Ceiling::PRESSURE,
        };
        let mut charge = self.try_take(memory.min(self.budget.memory.level(2)), 1, ceiling)?;
        charge.is_response = true;
        if self.responses.fetch_add(1, Relaxed) == 0 {
            self.budget.busy.fetch_add(1, Relaxed);
            self.note_progress();
        }
        Some(charge)
    }

    /// Waits for room for a new response, or returns `None` if too much of this connection's waits.
    pub(crate) async fn admit(self: &Arc<Self>, memory: usize) -> Option<Charge> {
        if self.waiting.load(Relaxed) == 0
            && let Some(charge) = self.try_admit(memory)
        {
            return Some(charge);
        }
        // A large future, which most requests need not carry.
        Box::pin(self.wait_for_admission(memory)).await
    }

    async fn wait_for_admission(self: &Arc<Self>, memory: usize) -> Option<Charge> {
        let others = self.waiting.fetch_add(memory, Relaxed);
        let _waiting = OnDrop(|| _ = self.waiting.fetch_sub(memory, Relaxed));
        if others > 0 && others + memory > MAX_WAITING {
            return None;
        }
        let _turn = self.admission.lock().await;
        Some(retry(|| async { self.try_admit(memory) }).await)
    }

    /// A charge for nothing.
    pub(crate) fn no_charge(self: &Arc<Self>) -> Charge {
        Charge { account: self.clone(), memory: 0, descriptors: 0, is_response: false }
    }

    /// Takes memory for a response's data.
    pub(crate) async fn buffer(self: &Arc<Self>, memory: usize) -> Charge {
        let _delay = self.delay();
        retry(|| async {
            let modest = self.holds_little() || self.chunks.load(Relaxed) == 0;
            self.try_take(memory, 0, if modest { Ceiling::FULL } else { Ceiling::MODEST })
        })
        .await
    }

    /// Takes memory that a response can do without, if there is plenty.
    pub(crate) fn try_buffer(self: &Arc<Self>, memory: usize) -> Option<Charge> {
        (!self.is_short_of_memory()).then(|| self.try_take(memory, 0, Ceiling::PRESSURE))?
    }

    pub(crate) fn is_short_of_memory(&self) -> bool {
        self.budget.is_short_of_memory()
    }

    /// Takes the descriptor of a TCP connection.
    pub(crate) async fn socket(self: &Arc<Self>) -> Charge {
        let charge = retry(|| async { self.try_take(0, 1, Ceiling::MODEST) }).await;
        self.note_progress();
        charge
    }

    /// Runs `work` on another thread, so that a slow disk holds up only those who need it.
    pub(crate) async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let _delay = self.delay();
        let _turn = match self.responses() > FEW_RESPONSES {
            true => self.budget.greedy.acquire().await.ok(),
            false => None,
        };
        blocking(self.budget.disk.clone().acquire_owned().await.ok(), work).await
    }

    /// Like [`on_disk`](Self::on_disk), for reading a folder into at most `memory` bytes.
    pub(crate) async fn list<T: Send + 'static>(
        self: &Arc<Self>,
        memory: usize,
        work: impl FnOnce(Charge) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let _delay = self.delay();
        let _turn = self.listing.lock().await;
        // Neither the thread nor the memory is held while waiting for the other.
        let (thread, charge) = retry(|| async {
            let thread = self.budget.listings.clone().acquire_owned().await.ok();
            let ceiling = if self.holds_little() { Ceiling::FIRST } else { Ceiling::PRESSURE };
            Some((thread, self.try_take(memory, 0, ceiling)?))
        })
        .await;
        blocking(thread, || work(charge)).await
    }

    /// Counts a response as delayed by us, until the result is dropped.
    fn delay(&self) -> impl Send {
        self.delayed.fetch_add(1, Relaxed);
        OnDrop(|| {
            if self.waits_for_us() {
                self.note_progress();
            }
            self.delayed.fetch_sub(1, Relaxed);
        })
    }

    fn holds_little(&self) -> bool {
        self.memory.load(Relaxed) < LITTLE_MEMORY
    }

    fn try_take(
        self: &Arc<Self>,
        memory: usize,
        descriptors: usize,
        ceiling: Ceiling,
    ) -> Option<Charge> {
        self.budget.try_take(memory, descriptors, ceiling).then(|| {
            self.memory.fetch_add(memory, Relaxed);
            self.descriptors.fetch_add(descriptors, Relaxed);
            Charge { account: self.clone(), memory, descriptors, is_response: false }
        })
    }
}

/// Memory and descriptors that are held until this is dropped.
pub(crate) struct Charge {
    account: Arc<Account>,
    memory: usize,
    descriptors: usize,
    is_response: bool,
}

impl Charge {
    pub(crate) fn account(&self) -> &Arc<Account> {
        &self.account
    }

    /// Gives back what it holds beyond these amounts.
    pub(crate) fn shrink_to(&mut self, memory: usize, descriptors: usize) {
        let memory = self.memory.saturating_sub(memory);
        let descriptors = self.descriptors.saturating_sub(descriptors);
        self.memory -= memory;
        self.descriptors -= descriptors;
        self.account.memory.fetch_sub(memory, Relaxed);
        self.account.descriptors.fetch_sub(descriptors, Relaxed);
        self.account.budget.memory.give_back(memory);
        self.account.budget.descriptors.give_back(descriptors);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.shrink_to(0, 0);
        if self.is_response && self.account.responses.fetch_sub(1, Relaxed) == 1 {
            self.account.budget.busy.fetch_sub(1, Relaxed);
            self.account.note_progress();
        }
    }
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

/// Tries ever more rarely. A queue would put a modest connection behind every greedy one.
async fn retry<T, F: Future<Output = Option<T>>>(attempt: impl Fn() -> F) -> T {
    let mut pause = Duration::from_millis(2);
    loop {
        if let Some(taken) = attempt().await {
            return taken;
        }
        sleep(pause).await;
        pause = (2 * pause).min(Duration::from_millis(250));
    }
}

async fn blocking<T: Send + 'static>(
    thread: Option<OwnedSemaphorePermit>,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(move || (work(), thread).0).await?
}
