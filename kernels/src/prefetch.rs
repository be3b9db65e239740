//! Loops that memory's speed bounds. The processor's own prefetcher stops at each page, and keeps too few lines on their
//! way to fill the bus.
#![allow(unsafe_code)]

use std::ops::Range;

use crate::cpu::vectorised;

/// Elements between two rounds of requests. This and their reach are the best measured on a Xeon and an EPYC.
pub(crate) const BLOCK: usize = 64;

/// Calls `f`, [`vectorised`], with each block of `0..len`. The compiler knows the length of all but the last.
#[inline(always)]
pub(crate) fn for_blocks(len: usize, mut f: impl FnMut(Range<usize>)) {
    vectorised(
        #[inline(always)]
        move || {
            for index in 0..len / BLOCK {
                f(index * BLOCK..index * BLOCK + BLOCK);
            }
            f(len - len % BLOCK..len)
        },
    )
}

/// `block`, after asking for the memory of a later one.
#[inline(always)]
pub(crate) fn ahead_of<T, Block: AsRef<[T]>>(block: Block) -> Block {
    #[cfg(target_arch = "x86_64")]
    for line in (0..size_of_val(block.as_ref())).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        let later = block.as_ref().as_ptr().wrapping_add(8 * BLOCK).cast::<i8>();
        // SAFETY: every x86-64 processor has the instruction, and it is a hint that faults at no address.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(later.wrapping_add(line)) };
    }
    block
}
