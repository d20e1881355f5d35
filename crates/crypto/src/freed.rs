//! An allocator for the tests, which shows what is left in memory when it is freed.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

/// What one thread has freed, in blocks of at least `least_len` bytes.
#[derive(Clone, Copy)]
pub(crate) struct Freed {
    least_len: usize,
    pub(crate) blocks: usize,
    pub(crate) nonzero_bytes: usize,
}

/// Drops `value`, and inspects each block of at least `least_len` bytes that this frees.
pub(crate) fn by_dropping<T>(value: T, least_len: usize) -> Freed {
    FREED.set(Some(Freed { least_len, blocks: 0, nonzero_bytes: 0 }));
    drop(value);
    FREED.take().unwrap()
}

thread_local! {
    static FREED: Cell<Option<Freed>> = const { Cell::new(None) };
}

#[global_allocator]
static ALLOCATOR: Inspector = Inspector;

struct Inspector;

// SAFETY: the system's allocator does the work, and the inspection neither allocates nor writes.
unsafe impl GlobalAlloc for Inspector {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that the system's allocator needs.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if let Some(mut freed) = FREED.get().filter(|freed| layout.size() >= freed.least_len) {
            freed.blocks += 1;
            for offset in 0..layout.size() {
                // SAFETY: the byte is in a block that is still allocated, and that began as zeros.
                let byte = unsafe { block.add(offset).read_volatile() };
                freed.nonzero_bytes += usize::from(byte != 0);
            }
            FREED.set(Some(freed));
        }
        // SAFETY: the block came from the system's allocator, with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}
