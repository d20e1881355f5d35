use std::{
    pin::Pin,
    sync::{Arc, atomic::AtomicBool},
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use tokio::{
    runtime::Handle,
    sync::Semaphore,
    time::{sleep, timeout},
};

use super::{activity::STALL_TIME, *};

/// The memory of each response in these tests.
const UNIT: usize = 1000;

fn budget(memory_units: usize, descriptors: usize) -> Arc<Budget> {
    Arc::new(Budget::with_limits(memory_units * UNIT, descriptors))
}

/// Admits as many responses as the account may have.
fn fill(account: &Arc<Account>) -> Vec<Charge> {
    std::iter::from_fn(|| account.try_admit(UNIT)).collect()
}

/// A request that waits for admission, with a waker that tells whether it has been woken.
struct Waiter {
    admission: Pin<Box<dyn Future<Output = Option<Charge>>>>,
    woken: Arc<Woken>,
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl Waiter {
    fn new(account: &Arc<Account>) -> Self {
        let account = account.clone();
        let admission = Box::pin(async move { account.admit(UNIT).await });
        let mut waiter = Self { admission, woken: Arc::default() };
        assert!(waiter.poll().is_none());
        waiter
    }

    fn is_woken(&self) -> bool {
        self.woken.0.load(Relaxed)
    }

    fn poll(&mut self) -> Option<Charge> {
        self.woken.0.store(false, Relaxed);
        let waker = Waker::from(self.woken.clone());
        match self.admission.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(charge) => Some(charge.expect("the request was rejected")),
            Poll::Pending => None,
        }
    }
}

#[test]
fn a_greedy_connection_leaves_room_for_modest_ones_and_all_comes_back() {
    for (memory, descriptors, greedy_gets, all_get) in [(80, 8000, 40, 70), (8000, 80, 60, 80)] {
        let budget = budget(memory, descriptors);
        let mut charges = fill(&Account::open(&budget));
        assert_eq!(charges.len(), greedy_gets);
        for _ in 0..100 {
            charges.extend(fill(&Account::open(&budget)));
        }
        assert_eq!(charges.len(), all_get);
        assert_eq!(budget.evictor.evictions(), 0);

        drop(charges);
        assert_eq!(budget.memory.used(), 0);
        assert_eq!(budget.descriptors.used(), 0);
        assert_eq!(budget.busy_accounts.load(Relaxed), 0);
        assert!(budget.evictor.is_empty());
    }
}

// The next two tests never await, so no timer can fire in them.
#[tokio::test]
async fn room_that_comes_back_wakes_modest_waiters_one_at_a_time() {
    for (memory, descriptors) in [(80, 8000), (8000, 80)] {
        let budget = budget(memory, descriptors);
        let greedy = Account::open(&budget);
        let _greedy_charges = fill(&greedy);
        let mut charges: Vec<_> = (0..100).flat_map(|_| fill(&Account::open(&budget))).collect();
        let greedy_waiter = Waiter::new(&greedy);
        let mut waiters = [(); 3].map(|()| Waiter::new(&Account::open(&budget)));
        let woken = |waiters: &[Waiter; 3]| waiters.each_ref().map(Waiter::is_woken);

        charges.pop();
        assert_eq!(woken(&waiters), [true, false, false]);
        let first = waiters[0].poll().expect("there is room for one");
        assert!(waiters[1].poll().is_none());
        assert_eq!(woken(&waiters), [false; 3], "a waiter that finds no room wakes no other");

        drop(first);
        assert_eq!(woken(&waiters), [false, false, true]);
        assert!(!greedy_waiter.is_woken());
    }
}

#[tokio::test]
async fn a_waiter_is_woken_when_its_connection_becomes_modest() {
    let budget = budget(80, 8000);
    let account = Account::open(&budget);
    let mut own: Vec<_> = (0..4).map(|_| account.try_admit(UNIT).unwrap()).collect();
    let _others = [(); 3].map(|()| fill(&Account::open(&budget)));
    let mut waiter = Waiter::new(&account);

    own.pop();
    assert!(budget.memory.is_above(Ceiling::GREEDY.memory));
    assert!(waiter.is_woken());
    assert!(waiter.poll().is_some());
}

#[tokio::test]
async fn a_waiter_evicts_a_reader_that_stalls_during_the_wait() {
    let budget = budget(80, 8000);
    let reader = Account::open(&budget);
    let held = reader.try_take(Amount::of_memory(80 * UNIT), Ceiling::FULL).unwrap();
    let close = async {
        reader.eviction.raised().await;
        drop(held);
    };
    let newcomer = Account::open(&budget);
    let both = async { tokio::join!(newcomer.admit(UNIT), close) };
    let (charge, ()) = timeout(10 * STALL_TIME, both).await.unwrap();
    assert!(charge.is_some());
}

#[tokio::test]
async fn waiting_for_the_disk_is_no_stall() {
    let budget = budget(80, 8000);
    let account = Account::open_at(&budget, Instant::now() - 10 * STALL_TIME);
    let _response = account.try_admit(UNIT).unwrap();
    account.activity.rewind();
    let evicted = disk::run(&account, move || Ok(budget.evictor.evict_one())).await.unwrap();
    assert!(!evicted);
    assert!(account.activity.progressed_at().elapsed() < STALL_TIME);
}

#[tokio::test]
async fn a_modest_connection_does_not_queue_for_the_disk_behind_a_greedy_one() {
    let budget = budget(8000, 8000);
    let greedy = Account::open(&budget);
    let modest = Account::open(&budget);
    let _responses = fill(&greedy);
    let gate = Arc::new(Semaphore::new(0));
    for _ in 0..100 {
        let greedy = greedy.clone();
        let gate = gate.clone();
        let stuck = move || Ok(Handle::current().block_on(gate.acquire()).is_ok());
        tokio::spawn(async move { disk::run(&greedy, stuck).await });
    }
    sleep(Duration::from_millis(50)).await;
    let served = timeout(STALL_TIME, disk::run(&modest, || Ok(()))).await;
    gate.close();
    assert!(served.is_ok());
}

#[tokio::test]
async fn only_so_much_may_wait_for_admission() {
    let budget = budget(80, 8000);
    let account = Account::open(&budget);
    let held = fill(&account);
    let admit = || account.admit(100 << 10);
    let (first, second, ()) = tokio::join!(biased; admit(), admit(), async { drop(held) });
    assert!(first.is_some());
    assert!(second.is_none());
}

#[test]
fn the_longest_stalled_go_first_and_only_as_many_as_needed() {
    let budget = budget(80, 8000);
    let accounts = [3, 30, 0, 20, 10].map(|stalled_seconds| {
        let opened = Instant::now() - Duration::from_secs(stalled_seconds);
        let account = Account::open_at(&budget, opened);
        let charges: Vec<_> = (0..8).map(|_| account.try_admit(UNIT).unwrap()).collect();
        account.activity.rewind();
        (account, charges)
    });
    let evicted = || accounts.each_ref().map(|(account, _)| account.eviction.is_raised());
    let _newcomer = Account::open(&budget).try_admit(UNIT).unwrap();
    assert_eq!(evicted(), [false; 5], "nobody has been refused yet");
    assert!(accounts[2].0.try_admit(UNIT).is_none());
    assert_eq!(evicted(), [false, true, false, true, false]);

    assert_eq!([(); 3].map(|()| budget.evictor.evict_one()), [true, true, false]);
    assert_eq!(evicted(), [true, true, false, true, true], "one that makes progress stays");
}
