//! Handles a failure of malloc. Rust would abort, which the postmaster takes for a crash of the whole server.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::report;

/// Ends only this connection when memory runs out. An allocator may not unwind, so it cannot raise a plain error.
struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;
static IS_EXHAUSTED: AtomicBool = AtomicBool::new(false);

// SAFETY: each call is the system allocator's, and none returns in its place.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller meets `GlobalAlloc`'s contract, which is also `System`'s.
        or_exit(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller meets `GlobalAlloc`'s contract, which is also `System`'s.
        or_exit(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: the caller meets `GlobalAlloc`'s contract, which is also `System`'s.
        or_exit(unsafe { System.realloc(block, layout, bytes) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller meets `GlobalAlloc`'s contract, which is also `System`'s.
        unsafe { System.dealloc(block, layout) }
    }
}

fn or_exit(block: *mut u8) -> *mut u8 {
    if block.is_null() {
        IS_EXHAUSTED.store(true, Relaxed);
        report::exit_for_lack_of_memory();
    }
    block
}

/// Returns whether the process is ending in the middle of an allocation. A callback must then leave stis's state alone.
pub fn is_exhausted() -> bool {
    IS_EXHAUSTED.load(Relaxed)
}

/// Returns whether `bytes` could be allocated now. Optional work asks first, so that it ends no user's connection.
pub fn has_room(bytes: usize) -> bool {
    let Ok(layout) = Layout::array::<u8>(bytes.max(1)) else { return false };
    // SAFETY: the size is not zero, and the block is freed untouched. The compiler must not see through the pair.
    unsafe {
        let block = std::hint::black_box(System.alloc(layout));
        if !block.is_null() {
            System.dealloc(block, layout);
        }
        !block.is_null()
    }
}
