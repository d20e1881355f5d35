//! What a shard's task does in one turn.
//!
//! Sockets move their own packets. The task does what they cannot: it wakes them, kicks frames
//! that were left for a fuller batch, retries a full ring, paces a rate cap, and spins.
//!
//! After each turn it is in one of these states, which [`Plan`] spells out:
//!
//! | State | When | Runs again |
//! |---|---|---|
//! | Busy | Senders are still adding frames, or frames for several sockets are on the rings | After the tasks that are ready |
//! | Spinning | The wait mode says so | After the ready tasks, timers and I/O |
//! | Timed | Frames or senders wait for the ring or the rate cap | At the timer, or as if asleep |
//! | Asleep | Otherwise | When a ring signals, or a socket asks |
//!
//! No wake-up is lost because of two rules. [`Sender::finish`](crate::Sender::finish) asks for the
//! task whenever it leaves work that the task does not know of. And the task never sleeps on
//! frames that a lone socket has not been woken for, or that could belong to several.

mod spin;

use crate::{
    shard::Halves,
    time::Nanos,
    tx::{Next, TaskId},
};
use spin::Spin;

/// Looks at the rings in one turn of spinning, before other tasks and timers get theirs.
const LOOKS: usize = 32;

/// How to wait for frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Wait {
    /// Sleep at once.
    #[default]
    Block,
    /// Spin after traffic, for as long as that catches frames.
    Adaptive,
    /// Never sleep.
    Spin,
    /// Never sleep, and run the NIC driver's poll.
    BusyPoll,
    /// Run the NIC driver's poll with its interrupts suspended, and sleep once that finds nothing.
    IrqSuspend,
}

/// What has happened since the last turn.
#[derive(Clone, Copy, Debug, Default)]
pub struct Signals {
    /// The timer has fired.
    pub timer: bool,
    /// A receive ring has signalled.
    pub frames: bool,
    /// The sender has asked for the task.
    pub sending: bool,
    /// A socket has sent or received.
    pub traffic: bool,
}

/// What to wait for before the next turn. A signal always brings one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// Come back after the tasks that are ready.
    pub again: bool,
    /// Come back after the ready tasks, timers and I/O.
    pub spin: bool,
    /// Set the timer to this, which is earlier than any time that it is set to.
    pub timer: Option<Nanos>,
    /// Traffic would start a spin, so it should bring a turn.
    pub dozing: bool,
    /// This turn saw frames arrive.
    pub arrived: bool,
}

/// The state that a shard's task keeps between turns.
pub struct Task {
    id: TaskId,
    /// The sender's count of transmits at the last look.
    accepted: u64,
    sending: bool,
    receiving: bool,
    /// Interrupts may be suspended, and stay so until a poll finds nothing.
    suspended: bool,
    timer_at: Option<Nanos>,
    spin: Spin,
}

impl Task {
    /// `spin_time` is how long [`Wait::Adaptive`] spins after traffic.
    pub fn new(id: TaskId, spin_time: Nanos) -> Self {
        Self {
            id,
            accepted: 0,
            // An earlier task may have left work.
            sending: true,
            receiving: true,
            suspended: false,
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
        let accepted = self.accepted;
        if self.sending || signals.sending || signals.timer {
            let next = shard.with_sender(|sender| sender.turn(self.id, &mut self.accepted, now));
            self.sending = next == Next::Again;
            if let Next::At(at) = next
                && self.timer_at.is_none_or(|set| at < set)
            {
                self.timer_at = Some(at);
                plan.timer = Some(at);
            }
        }

        plan.spin = match wait {
            Wait::Block | Wait::IrqSuspend => false,
            Wait::Adaptive => self.spin.goes_on(signals.traffic || self.accepted != accepted, now),
            Wait::Spin | Wait::BusyPoll => true,
        };
        plan.dozing = !plan.spin && wait == Wait::Adaptive && self.spin.would_start(now);
        if plan.spin {
            if wait == Wait::BusyPoll {
                shard.busy_poll();
            }
            let looks = if self.sending || wait == Wait::BusyPoll { 1 } else { LOOKS };
            plan.arrived = plan.arrived || (0..looks).any(|_| shard.has_frames());
            if !self.sending || plan.arrived {
                self.spin.looked(plan.arrived);
            }
        }
        // Even if the mode has just changed, the task must not sleep with interrupts suspended.
        if self.suspended || wait == Wait::IrqSuspend && signals.frames {
            self.suspended = shard.poll_suspended(wait == Wait::IrqSuspend && signals.frames);
            plan.arrived |= self.suspended;
            plan.spin |= self.suspended;
        }
        if plan.arrived || self.receiving {
            self.receiving = shard.with_receiver(|receiver| receiver.dispatch());
        }
        plan.again = self.sending || self.receiving;
        plan
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        rx::Receiver,
        shard::{Setup, Shard},
        tx::Sender,
    };

    /// A NIC whose next so many polls each find a frame.
    struct Busy {
        shard: Shard,
        fruitful_polls: u32,
        polls: u32,
    }

    impl Halves for Busy {
        fn with_sender<T>(&mut self, work: impl FnOnce(&mut Sender) -> T) -> T {
            self.shard.with_sender(work)
        }

        fn with_receiver<T>(&mut self, work: impl FnOnce(&mut Receiver) -> T) -> T {
            self.shard.with_receiver(work)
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
            let mut nic = Busy { shard: Shard::new(Setup::default()), fruitful_polls: 3, polls: 0 };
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
