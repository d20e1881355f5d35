//! Work that may wait for the disk. It runs on other threads, so that a slow disk holds up only
//! the requests that need it.

use std::{io, sync::Arc};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Account, Amount, Ceiling, Charge, account::FEW_RESPONSES};

/// The most threads that find or read files at once.
pub(super) const MAX_THREADS: usize = 32;
/// The most of those threads that greedy connections get, so that a modest one finds a thread free.
const MAX_GREEDY_THREADS: usize = 24;
/// The most threads that read folders at once, beside those for files.
const MAX_LISTING_THREADS: usize = 2;

/// Permits to use tokio's blocking threads. No semaphore is ever closed.
pub(super) struct Threads {
    files: Arc<Semaphore>,
    greedy: Semaphore,
    listings: Arc<Semaphore>,
}

impl Default for Threads {
    fn default() -> Self {
        Self {
            files: Arc::new(Semaphore::new(MAX_THREADS)),
            greedy: Semaphore::new(MAX_GREEDY_THREADS),
            listings: Arc::new(Semaphore::new(MAX_LISTING_THREADS)),
        }
    }
}

/// Runs `work`, which finds or reads a file for `account`'s connection.
pub(crate) async fn run<T: Send + 'static>(
    account: &Account,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let threads = &account.budget.disk_threads;
    let _delay = account.activity.delay();
    let is_greedy = account.activity.responses() > FEW_RESPONSES;
    let _greedy_permit = if is_greedy { threads.greedy.acquire().await.ok() } else { None };
    let permit = threads.files.clone().acquire_owned().await.ok();
    spawn(permit, work).await
}

/// Runs `work`, which reads a folder, and gives it a charge for `memory` bytes.
pub(crate) async fn list<T: Send + 'static>(
    account: &Arc<Account>,
    memory: usize,
    work: impl FnOnce(Charge) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let _delay = account.activity.delay();
    let _turn = account.listing_turn.lock().await;
    let amount = Amount::of_memory(memory);
    let ceiling = || if account.holds_little() { Ceiling::FIRST } else { Ceiling::GREEDY };
    loop {
        let permit = account.budget.disk_threads.listings.clone().acquire_owned().await.ok();
        if let Some(charge) = account.try_take(amount, ceiling()) {
            return spawn(permit, || work(charge)).await;
        }
        // A listing that waits for memory must not keep a thread from one that could have memory.
        drop(permit);
        account.wait_for_room(amount, ceiling).await;
    }
}

async fn spawn<T: Send + 'static>(
    permit: Option<OwnedSemaphorePermit>,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    // The work goes on even if its request is cancelled, so the thread holds the permit.
    let holding_permit = move || {
        let _permit = permit;
        work()
    };
    tokio::task::spawn_blocking(holding_permit).await?
}
