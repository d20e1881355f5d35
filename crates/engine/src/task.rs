//! What a shard's task does in one turn.
//!
//! Sockets move their own packets. The task does only what no socket is there to do: it wakes a
//! socket when frames arrive, kicks frames that were left for a fuller batch, retries a full ring,
//! paces a rate cap, and spins.
//!
//! After each turn the task is in one of four states, which its [`Plan`] spells out:
//!
//! | State | When | Runs again |
//! |---|---|---|
//! | Busy | Senders are still adding frames, or frames for several sockets are on the rings | After the tasks that are ready |
//! | Spinning | The wait mode says so | After the ready tasks, timers and I/O |
//! | Timed | Frames or senders wait for the ring or the rate cap | At the timer, or as if asleep |
//! | Asleep | Otherwise | When a ring signals, or a socket asks |
//!
//! Two rules keep a wake-up from being lost:
//!
//! - The egress knows which tasks are awake. When a sender leaves work behind and its task is not
//!   among those, [`Egress::finish`](crate::Egress::finish) tells the sender to wake the task.
//! - The task sleeps with frames on the rings only if they all belong to one socket, and it has
//!   woken that socket.

mod spin;

use crate::{shard::Halves, time::Nanos, tx::Next, wait::Wait};
use spin::Spin;

/// How often one turn of spinning looks at the rings, before other tasks and timers get theirs.
const LOOKS_PER_TURN: usize = 32;

/// Names a [`Task`]. Several may look after one egress.
pub type TaskId = u64;

/// The state that a shard's task keeps between turns.
pub struct Task {
    id: TaskId,
    /// The egress's count of transmits at the last turn. A burst goes on while it grows.
    transmits_seen: u64,
    /// The egress needs another turn as soon as the ready tasks have run.
    is_sending: bool,
    /// The same for the ingress.
    is_receiving: bool,
    /// Interrupts may be suspended, and stay so until a poll finds nothing.
    is_suspended: bool,
    timer_at: Option<Nanos>,
    spin: Spin,
}

/// What has happened since the last turn.
#[derive(Clone, Copy, Debug, Default)]
pub struct Signals {
    /// The timer has fired.
    pub timer: bool,
    /// A receive ring has signalled.
    pub frames: bool,
    /// A sender has left work for the task.
    pub sending: bool,
    /// The packets that the shard's rings have ever sent and received.
    pub packets: u64,
}

/// What to wait for before the next turn. Any of the [`Signals`] but `packets` brings one too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// Come back after the tasks that are ready.
    pub again: bool,
    /// Come back after the ready tasks, timers and I/O.
    pub spin: bool,
    /// Set the timer to this time, which is earlier than any that it is set to.
    pub timer: Option<Nanos>,
    /// Traffic would start a spin, so it should bring a turn.
    pub wake_on_traffic: bool,
    /// This turn saw frames arrive.
    pub arrived: bool,
}

impl Task {
    /// `spin_time` is how long [`Wait::Adaptive`] spins after traffic.
    pub fn new(id: TaskId, spin_time: Nanos) -> Self {
        Self {
            id,
            transmits_seen: 0,
            // An earlier task of this shard may have left work in either half.
            is_sending: true,
            is_receiving: true,
            is_suspended: false,
            timer_at: None,
            spin: Spin::new(spin_time),
        }
    }

    /// Does what is due, and says what to wait for.
    pub fn turn(
        &mut self,
        shard: &mut impl Halves,
        signals: Signals,
        wait: Wait,
        now: Nanos,
    ) -> Plan {
        let mut plan = Plan { arrived: signals.frames, ..Plan::default() };
        if signals.timer {
            self.timer_at = None;
        }

        if self.is_sending || signals.sending || signals.timer {
            plan.timer = self.serve_egress(shard, now);
        }

        plan.spin = match wait {
            Wait::Block | Wait::IrqSuspend => false,
            Wait::Adaptive => self.spin.goes_on(signals.packets, now),
            Wait::Spin | Wait::BusyPoll => true,
        };
        plan.wake_on_traffic = !plan.spin && wait == Wait::Adaptive && self.spin.is_on();
        if plan.spin {
            plan.arrived = self.look_for_frames(shard, wait, plan.arrived);
        }

        // The task must not sleep with interrupts suspended, even if the mode has just changed.
        let suspends = wait == Wait::IrqSuspend && signals.frames;
        if self.is_suspended || suspends {
            self.is_suspended = shard.poll_suspended(suspends);
            plan.arrived |= self.is_suspended;
            plan.spin |= self.is_suspended;
        }

        if plan.arrived || self.is_receiving {
            self.is_receiving = shard.with_ingress(|ingress| ingress.dispatch());
        }
        plan.again = self.is_sending || self.is_receiving;
        plan
    }

    /// Gives the egress its turn, and returns the time that the timer must be moved up to.
    fn serve_egress(&mut self, shard: &mut impl Halves, now: Nanos) -> Option<Nanos> {
        let next = shard.with_egress(|egress| egress.turn(self.id, &mut self.transmits_seen, now));
        self.is_sending = next == Next::Again;
        match next {
            Next::At(at) if self.timer_at.is_none_or(|set| at < set) => {
                self.timer_at = Some(at);
                Some(at)
            }
            _ => None,
        }
    }

    /// Spins for one turn, and says whether frames have arrived.
    fn look_for_frames(&self, shard: &mut impl Halves, wait: Wait, signalled: bool) -> bool {
        if wait == Wait::BusyPoll {
            shard.busy_poll();
        }
        // Senders must not be kept waiting, and under busy polling only a poll can bring a frame.
        let looks = if self.is_sending || wait == Wait::BusyPoll { 1 } else { LOOKS_PER_TURN };
        signalled || (0..looks).any(|_| shard.has_frames())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        rx::Ingress,
        shard::{Shard, ShardConfig},
        tx::Egress,
    };

    /// A NIC whose first `fruitful_polls` polls each find a frame.
    struct Busy {
        shard: Shard,
        fruitful_polls: u32,
        polls: u32,
    }

    impl Halves for Busy {
        fn with_egress<T>(&mut self, work: impl FnOnce(&mut Egress) -> T) -> T {
            self.shard.with_egress(work)
        }

        fn with_ingress<T>(&mut self, work: impl FnOnce(&mut Ingress) -> T) -> T {
            self.shard.with_ingress(work)
        }

        fn has_frames(&mut self) -> bool {
            false
        }

        fn poll_suspended(&mut self, _: bool) -> bool {
            self.polls += 1;
            self.polls <= self.fruitful_polls
        }
    }

    #[test]
    fn the_task_sleeps_only_after_the_poll_that_resumes_interrupts() {
        for later_mode in [Wait::IrqSuspend, Wait::Block] {
            let mut nic =
                Busy { shard: Shard::new(&ShardConfig::default()), fruitful_polls: 3, polls: 0 };
            let mut task = Task::new(1, 0);
            let mut spins = |frames, wait| {
                task.turn(&mut nic, Signals { frames, ..Signals::default() }, wait, 0).spin
            };
            assert!(!spins(false, Wait::IrqSuspend) && spins(true, Wait::IrqSuspend));
            assert_eq!(
                [(); 5].map(|()| spins(false, later_mode)),
                [true, true, false, false, false]
            );
            assert_eq!(nic.polls, 4);
        }
    }
}
