//! Runs mostly wait for their paths, so many go on at once: as many as the cores can carry.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::mpsc,
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow};

/// The least time between two starts, so that their handshakes do not compete for a core.
const STAGGER: Duration = Duration::from_millis(30);

#[derive(Clone, Copy)]
pub(super) struct Job {
    /// Jobs with the same index never run at once, and keep their order if they cost the same.
    pub(super) index: usize,
    pub(super) round: u32,
    /// How many cores the job keeps busy.
    pub(super) cores: f64,
}

/// Does the jobs, each on a thread, and returns their results in the order that they ended.
///
/// The running jobs need at most `capacity` cores, except that a larger job runs alone. After a
/// failure no further job starts.
pub(super) fn run_together<T: Send>(
    mut waiting: Vec<Job>,
    capacity: f64,
    work: impl Fn(Job) -> Result<T> + Sync,
) -> Result<Vec<(Job, T)>> {
    // The largest jobs go first and the small ones fill the gaps, so that none is left for the end.
    waiting.sort_by(|first, second| second.cores.total_cmp(&first.cores));
    let (sender, receiver) = mpsc::channel();
    let mut running: Vec<Job> = Vec::new();
    let mut finished = Vec::new();
    thread::scope(|scope| {
        while !waiting.is_empty() || !running.is_empty() {
            let free = capacity - running.iter().map(|job| job.cores).sum::<f64>();
            let can_start = |job: &Job| {
                let fits = job.cores <= free || running.is_empty();
                fits && running.iter().all(|other| other.index != job.index)
            };
            let ended = if let Some(position) = waiting.iter().position(can_start) {
                let job = waiting.remove(position);
                running.push(job);
                let sender = sender.clone();
                let work = &work;
                scope.spawn(move || {
                    let result = catch_unwind(AssertUnwindSafe(|| work(job)));
                    _ = sender.send((job, result));
                });
                thread::sleep(STAGGER);
                receiver.try_recv().ok()
            } else {
                receiver.recv().ok()
            };
            for (job, result) in ended.into_iter().chain(receiver.try_iter()) {
                running.retain(|other| other.index != job.index);
                finished.push((job, result.map_err(|_| anyhow!("a measurement panicked"))??));
            }
        }
        Ok(finished)
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use anyhow::bail;

    use super::*;

    #[test]
    fn jobs_keep_within_the_capacity_and_one_index_keeps_its_order() {
        let mut jobs = Vec::new();
        for round in 0..2 {
            for (index, cores) in [0.25, 0.5, 0.5, 3.0].into_iter().enumerate() {
                jobs.push(Job { index, round, cores });
            }
        }
        let running = Mutex::new(Vec::<Job>::new());
        let finished = run_together(jobs, 1.0, |job| {
            let mut others = running.lock().unwrap();
            let load: f64 = others.iter().map(|other| other.cores).sum();
            assert!(others.is_empty() || load + job.cores <= 1.0);
            assert!(others.iter().all(|other| other.index != job.index));
            others.push(job);
            drop(others);
            thread::sleep(4 * STAGGER);
            running.lock().unwrap().retain(|other| other.index != job.index);
            Ok(())
        });
        let mut order: Vec<_> =
            finished.unwrap().iter().map(|(job, ())| (job.index, job.round)).collect();
        order.sort_by_key(|&(index, _)| index);
        assert!(order.len() == 8 && order.is_sorted(), "{order:?}");
    }

    #[test]
    fn a_failure_ends_the_schedule() {
        let jobs = (0..3).map(|round| Job { index: 0, round, cores: 0.1 }).collect();
        let started = Mutex::new(0);
        let result = run_together::<()>(jobs, 1.0, |_| {
            *started.lock().unwrap() += 1;
            bail!("no bytes")
        });
        assert_eq!(result.err().unwrap().to_string(), "no bytes");
        assert_eq!(*started.lock().unwrap(), 1);
    }
}
