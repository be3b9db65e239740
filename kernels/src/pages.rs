//! Host memory that is zeroed when it is first touched.
#![allow(unsafe_code)]

/// Zeros that take no memory until they are written.
pub(crate) fn zeroed<T: Clone + Default>(count: usize) -> Vec<T> {
    let elements = vec![T::default(); count];
    #[cfg(target_os = "linux")]
    prefer_huge_pages(&elements);
    elements
}

/// Touching a buffer page by small page takes over three times as long as by huge ones.
#[cfg(target_os = "linux")]
fn prefer_huge_pages<T>(elements: &[T]) {
    const HUGE_PAGE: usize = 2 << 20;
    /// glibc gives anything this large a mapping of its own, so the advice ends with the buffer.
    const SMALLEST: usize = 32 << 20;
    let (start, bytes) = (elements.as_ptr().cast::<u8>(), size_of_val(elements));
    if bytes >= SMALLEST {
        let skipped = start.addr().wrapping_neg() % HUGE_PAGE;
        let (first, len) = (start.wrapping_add(skipped), (bytes - skipped) / HUGE_PAGE * HUGE_PAGE);
        // SAFETY: the range lies within the buffer, and this advice changes no contents. A kernel may decline it.
        unsafe { libc::madvise(first.cast_mut().cast(), len, libc::MADV_HUGEPAGE) };
    }
}
