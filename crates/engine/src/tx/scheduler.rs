//! Deficit round-robin over flows, with sparse flows first (the scheduler of RFC 8290).

use std::collections::VecDeque;

/// The bytes that a flow may send in one round.
const QUANTUM: i32 = 1500;
/// After so many items of sparse flows comes another flow's, so that new flows cannot starve it.
const SPARSE_RUN: u32 = 7;
const NONE: u32 = u32::MAX;

/// Holds a fixed number of items, and never allocates after it is made.
pub(crate) struct Scheduler<T> {
    flows: Box<[Flow]>,
    nodes: Box<[Node<T>]>,
    free: Vec<u32>,
    /// Flows that have just become active.
    sparse: VecDeque<u32>,
    backlogged: VecDeque<u32>,
    sparse_run: u32,
}

#[derive(Clone, Copy, Default)]
struct Flow {
    head: u32,
    tail: u32,
    len: u32,
    deficit: i32,
    listed: bool,
}

struct Node<T> {
    item: Option<T>,
    bytes: i32,
    next: u32,
}

impl<T> Scheduler<T> {
    pub(crate) fn new(flows: usize, capacity: usize) -> Self {
        let node = |_| Node { item: None, bytes: 0, next: NONE };
        Self {
            flows: vec![Flow::default(); flows].into(),
            nodes: (0..capacity).map(node).collect(),
            free: (0..capacity as u32).collect(),
            sparse: VecDeque::with_capacity(flows),
            backlogged: VecDeque::with_capacity(flows),
            sparse_run: 0,
        }
    }

    /// Gives the item back if there is no room.
    pub(crate) fn push(&mut self, id: u32, item: T, bytes: usize) -> Result<(), T> {
        let Some(node) = self.free.pop() else {
            return Err(item);
        };
        self.nodes[node as usize] = Node { item: Some(item), bytes: bytes as i32, next: NONE };
        let flow = &mut self.flows[id as usize];
        match flow.len {
            0 => flow.head = node,
            _ => self.nodes[flow.tail as usize].next = node,
        }
        flow.tail = node;
        flow.len += 1;
        if !flow.listed {
            flow.listed = true;
            flow.deficit = QUANTUM;
            self.sparse.push_back(id);
        }
        Ok(())
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        loop {
            let is_sparse = !self.sparse.is_empty()
                && (self.sparse_run < SPARSE_RUN || self.backlogged.is_empty());
            let list = if is_sparse { &mut self.sparse } else { &mut self.backlogged };
            let id = *list.front()?;
            let flow = &mut self.flows[id as usize];
            if flow.deficit > 0 && flow.len > 0 {
                let node = &mut self.nodes[flow.head as usize];
                self.free.push(flow.head);
                flow.head = node.next;
                flow.len -= 1;
                flow.deficit -= node.bytes;
                self.sparse_run = if is_sparse { SPARSE_RUN.min(self.sparse_run + 1) } else { 0 };
                return node.item.take();
            }
            list.pop_front();
            if flow.deficit <= 0 {
                flow.deficit += QUANTUM;
            } else if !is_sparse {
                flow.listed = false;
                continue;
            }
            // An emptied sparse flow waits out a round too, or it could stay sparse for ever.
            self.backlogged.push_back(id);
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.nodes.len() - self.free.len()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl<T> Scheduler<T> {
        fn queued(&self, id: u32) -> usize {
            self.flows[id as usize].len as usize
        }
    }

    #[test]
    fn flows_get_equal_bytes_whatever_their_packet_size() {
        let sizes = [100, 700, 1500, 3800];
        let mut scheduler = Scheduler::new(4, 16);
        let (mut sent, mut pushed, mut popped) = ([0; 4], [0; 4], [0; 4]);
        for _ in 0..20_000 {
            for id in 0..4 {
                while scheduler.queued(id as u32) < 4 {
                    scheduler.push(id as u32, (id, pushed[id]), sizes[id]).unwrap();
                    pushed[id] += 1;
                }
            }
            let (id, serial) = scheduler.pop().unwrap();
            assert_eq!(serial, popped[id], "a flow keeps its order");
            popped[id] += 1;
            sent[id] += sizes[id];
        }
        let spread = sent.iter().max().unwrap() - sent.iter().min().unwrap();
        assert!(spread <= 1500 + 3800, "{sent:?}");
    }

    #[test]
    fn a_sparse_flow_goes_first_but_cannot_starve_the_rest() {
        let mut scheduler = Scheduler::new(2, 101);
        for _ in 0..100 {
            scheduler.push(0, 0, 1500).unwrap();
        }
        assert_eq!([scheduler.pop(), scheduler.pop()], [Some(0); 2]);
        scheduler.push(1, 1, 1500).unwrap();
        assert_eq!(scheduler.pop(), Some(1));

        let mut bulk = 0;
        for _ in 0..40 {
            if scheduler.queued(1) == 0 {
                scheduler.push(1, 1, 1500).unwrap();
            }
            bulk += usize::from(scheduler.pop() == Some(0));
        }
        assert_eq!(bulk, 20);
    }

    #[test]
    fn a_full_scheduler_returns_the_item() {
        let mut scheduler = Scheduler::new(1, 1);
        assert_eq!(scheduler.push(0, 'a', 1), Ok(()));
        assert_eq!(scheduler.push(0, 'b', 1), Err('b'));
        assert_eq!([scheduler.pop(), scheduler.pop()], [Some('a'), None]);
    }
}
