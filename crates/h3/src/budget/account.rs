//! One connection's part of the budget: taking memory and descriptors, and giving them back.

use std::{
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::{Duration, Instant},
};

use tokio::{sync::Mutex, time::sleep};

use super::{
    Amount, Budget, Ceiling, activity::Activity, eviction::EvictionSignal, wait_queue::WaitQueue,
};

/// A connection with fewer responses than this is modest when it asks for another.
pub(super) const FEW_RESPONSES: usize = 4;
/// A connection that holds less memory than this is modest when it asks for more.
const LITTLE_MEMORY_BYTES: usize = 512 << 10;
/// The most memory that one connection's requests may take while they wait for admission.
const MAX_QUEUED_BYTES: usize = 128 << 10;
/// How often a waiting task asks again, though nothing has woken it.
///
/// A reader becomes stalled by doing nothing, so no event announces that it could be evicted. Only
/// a refused request starts the search for such readers.
const RETRY_PERIOD: Duration = Duration::from_millis(250);

/// What one connection holds of the budget.
pub(crate) struct Account {
    pub(super) budget: Arc<Budget>,
    memory: AtomicUsize,
    descriptors: AtomicUsize,
    is_unproven: AtomicBool,
    /// Woken when the connection has given back so much that it may have a higher ceiling.
    ceiling_changes: WaitQueue,
    /// Woken when a response ends.
    endings: WaitQueue,
    /// Lets one request at a time wait for admission, so that they start in order.
    admission_turn: Mutex<()>,
    /// Lets one request at a time read a folder.
    pub(super) listing_turn: Mutex<()>,
    pub(crate) activity: Activity,
    pub(crate) eviction: EvictionSignal,
}

impl Account {
    pub(crate) fn open(budget: &Arc<Budget>) -> Arc<Self> {
        Self::open_at(budget, Instant::now())
    }

    pub(super) fn open_at(budget: &Arc<Budget>, opened: Instant) -> Arc<Self> {
        let account = Arc::new(Self {
            budget: budget.clone(),
            memory: AtomicUsize::new(0),
            descriptors: AtomicUsize::new(0),
            is_unproven: AtomicBool::new(false),
            ceiling_changes: WaitQueue::default(),
            endings: WaitQueue::default(),
            admission_turn: Mutex::new(()),
            listing_turn: Mutex::new(()),
            activity: Activity::new(opened),
            eviction: EvictionSignal::default(),
        });
        budget.evictor.register(&account);
        account
    }

    /// Holds the connection to the lowest ceiling while its client's address may be forged.
    pub(crate) fn set_unproven(&self, is_unproven: bool) {
        self.is_unproven.store(is_unproven, SeqCst);
        self.ceiling_changes.wake_all();
    }

    /// Takes `memory` and a descriptor for a new response, and waits for them if need be.
    ///
    /// Returns `None` if too many of this connection's requests are waiting already.
    pub(crate) async fn admit(self: &Arc<Self>, memory: usize) -> Option<Charge> {
        if !self.activity.has_queued_requests()
            && let Some(charge) = self.try_admit(memory)
        {
            return Some(charge);
        }
        // Waiting takes a large future, which the box keeps out of every request's own.
        Box::pin(self.queue_for_admission(memory)).await
    }

    /// Waits until the requests that wait for admission have had it.
    pub(crate) async fn until_admitted(&self) {
        if self.activity.has_queued_requests() {
            drop(self.admission_turn.lock().await);
        }
    }

    /// Waits until the connection has fewer responses than `limit`.
    pub(crate) async fn until_fewer_responses(&self, limit: usize) {
        if self.activity.responses() >= limit {
            self.endings.wait_until(|| self.activity.responses() < limit).await;
        }
    }

    /// Takes memory for a chunk of a body, and waits for it if need be.
    pub(crate) async fn take_buffer(self: &Arc<Self>, memory: usize) -> Charge {
        let _delay = self.activity.delay();
        // A connection with no chunk under way can give nothing back until it gets one.
        let is_modest = || self.holds_little() || !self.activity.has_chunks();
        let ceiling = || if is_modest() { Ceiling::FULL } else { Ceiling::MODEST };
        self.take(Amount::of_memory(memory), ceiling).await
    }

    /// Takes memory that a response can do without, if there is plenty.
    pub(crate) fn take_spare(self: &Arc<Self>, memory: usize) -> Option<Charge> {
        if self.is_short_of_memory() {
            return None;
        }
        self.try_take(Amount::of_memory(memory), Ceiling::GREEDY)
    }

    /// Takes the descriptor of a TCP connection, and waits for it if need be.
    pub(crate) async fn take_socket(self: &Arc<Self>) -> Charge {
        let charge = self.take(Amount::ONE_DESCRIPTOR, || Ceiling::MODEST).await;
        // The client is not to blame for the wait.
        self.activity.note_progress();
        charge
    }

    /// A charge for nothing, for the response to a request that was not admitted.
    pub(crate) fn empty_charge(self: &Arc<Self>) -> Charge {
        Charge { account: self.clone(), amount: Amount::default(), is_response: false }
    }

    /// Whether the server as a whole is short of memory.
    pub(crate) fn is_short_of_memory(&self) -> bool {
        self.budget.is_short_of_memory()
    }

    pub(super) fn holdings(&self) -> Amount {
        Amount { memory: self.memory.load(Relaxed), descriptors: self.descriptors.load(Relaxed) }
    }

    pub(super) fn holds_little(&self) -> bool {
        self.memory.load(SeqCst) < LITTLE_MEMORY_BYTES
    }

    pub(super) fn try_admit(self: &Arc<Self>, memory: usize) -> Option<Charge> {
        let charge = self.try_take(self.admission_amount(memory), self.admission_ceiling())?;
        Some(self.begin_response(charge))
    }

    pub(super) fn try_take(self: &Arc<Self>, amount: Amount, ceiling: Ceiling) -> Option<Charge> {
        if !self.budget.try_take(amount, self.allowed(ceiling)) {
            return None;
        }
        self.memory.fetch_add(amount.memory, SeqCst);
        if amount.descriptors > 0 {
            self.descriptors.fetch_add(amount.descriptors, Relaxed);
        }
        Some(Charge { account: self.clone(), amount, is_response: false })
    }

    /// Waits until it is worth asking for `amount` again.
    pub(super) async fn wait_for_room(&self, amount: Amount, ceiling: impl Fn() -> Ceiling) {
        let ceiling = || self.allowed(ceiling());
        let current = ceiling();
        tokio::select! {
            () = self.budget.room_for(amount, current) => {}
            () = self.ceiling_changes.wait_until(|| ceiling() != current) => {}
            () = sleep(RETRY_PERIOD) => {}
        }
    }

    /// Records that the transport has dropped a chunk of `len` bytes.
    pub(super) fn end_chunk(&self, len: usize) {
        if self.activity.end_chunk(len) == 0 {
            self.ceiling_changes.wake_all();
        }
    }

    fn allowed(&self, ceiling: Ceiling) -> Ceiling {
        if self.is_unproven.load(SeqCst) { Ceiling::UNPROVEN } else { ceiling }
    }

    async fn take(self: &Arc<Self>, amount: Amount, ceiling: impl Fn() -> Ceiling) -> Charge {
        loop {
            if let Some(charge) = self.try_take(amount, ceiling()) {
                return charge;
            }
            Box::pin(self.wait_for_room(amount, &ceiling)).await;
        }
    }

    async fn queue_for_admission(self: &Arc<Self>, memory: usize) -> Option<Charge> {
        let queued = self.activity.queue_request(memory);
        // One request may always wait, however large it is.
        if queued.earlier > 0 && queued.earlier + memory > MAX_QUEUED_BYTES {
            return None;
        }
        let _turn = self.admission_turn.lock().await;
        let charge = self.take(self.admission_amount(memory), || self.admission_ceiling()).await;
        Some(self.begin_response(charge))
    }

    /// No request is charged more than a quarter of the memory, so each can fit under any ceiling.
    fn admission_amount(&self, memory: usize) -> Amount {
        Amount { memory: memory.min(self.budget.memory.level(2)), descriptors: 1 }
    }

    fn admission_ceiling(&self) -> Ceiling {
        match self.activity.responses() {
            0 => Ceiling::FIRST,
            1..FEW_RESPONSES => Ceiling::MODEST,
            _ => Ceiling::GREEDY,
        }
    }

    fn begin_response(&self, mut charge: Charge) -> Charge {
        charge.is_response = true;
        if self.activity.begin_response() == 1 {
            self.budget.busy_accounts.fetch_add(1, Relaxed);
        }
        charge
    }

    fn end_response(&self) {
        let responses = self.activity.end_response();
        if responses == 0 {
            self.budget.busy_accounts.fetch_sub(1, Relaxed);
        }
        self.endings.wake_all();
        if responses < FEW_RESPONSES {
            self.ceiling_changes.wake_all();
        }
    }

    fn give_back(&self, amount: Amount) {
        // Most amounts lack a part or are empty, and a test is cheaper than an atomic write.
        if amount.descriptors > 0 {
            self.descriptors.fetch_sub(amount.descriptors, Relaxed);
        } else if amount.memory == 0 {
            return;
        }
        let before = self.memory.fetch_sub(amount.memory, SeqCst);
        self.budget.give_back(amount);
        if before >= LITTLE_MEMORY_BYTES && before - amount.memory < LITTLE_MEMORY_BYTES {
            self.ceiling_changes.wake_all();
        }
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.budget.evictor.unregister(self);
    }
}

/// Memory and descriptors that are held until this is dropped.
pub(crate) struct Charge {
    account: Arc<Account>,
    amount: Amount,
    /// Whether this charge admitted a response, which then ends with the charge.
    is_response: bool,
}

impl Charge {
    pub(crate) fn account(&self) -> &Arc<Account> {
        &self.account
    }

    pub(super) fn memory(&self) -> usize {
        self.amount.memory
    }

    /// Takes over the memory of another charge of the same account.
    pub(super) fn absorb(&mut self, mut other: Self) {
        self.amount.memory += std::mem::take(&mut other.amount.memory);
    }

    /// Gives back whatever the charge holds beyond `kept`.
    pub(crate) fn shrink_to(&mut self, kept: Amount) {
        let excess = self.amount.saturating_sub(kept);
        self.amount = self.amount.saturating_sub(excess);
        self.account.give_back(excess);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.give_back(self.amount);
        if self.is_response {
            self.account.end_response();
        }
    }
}
