//! Loops that memory's speed bounds. The processor's own prefetcher stops at each page, and keeps too few lines on their
//! way to fill the bus.
#![allow(unsafe_code)]

use std::ops::Range;

use crate::cpu::{Element, vectorised};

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

/// Fills a slice from its start. An ordinary store would first read each line that it is about to overwrite.
pub(crate) struct PastCache<'a, T>(&'a mut [T]);

impl<'a, T: Element> PastCache<'a, T> {
    pub fn new(rest: &'a mut [T]) -> Self {
        Self(rest)
    }

    #[inline(always)]
    pub fn append(&mut self, values: &[T]) {
        let next;
        (next, self.0) = std::mem::take(&mut self.0).split_at_mut(values.len());
        #[cfg(target_arch = "x86_64")]
        if next.as_ptr().addr().is_multiple_of(16) && size_of_val(values).is_multiple_of(16) {
            use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_stream_si128};
            let (from, to) = (values.as_ptr().cast::<__m128i>(), next.as_mut_ptr().cast::<__m128i>());
            for at in 0..size_of_val(values) / 16 {
                // SAFETY: both slices have these bytes, of plain numbers, and the target is aligned. Nothing can touch it
                // again before the fence in `drop`.
                unsafe { _mm_stream_si128(to.add(at), _mm_loadu_si128(from.add(at))) };
            }
            return;
        }
        next.copy_from_slice(values);
    }
}

impl<T> Drop for PastCache<'_, T> {
    fn drop(&mut self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 processor has the instruction.
        unsafe {
            std::arch::x86_64::_mm_sfence()
        };
    }
}
