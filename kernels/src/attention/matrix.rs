//! Strided views of host memory, and their products.
#![allow(unsafe_code)]

use std::ops::Range;

/// A matrix whose element `(r, c)` is `data[r * strides[0] + c * strides[1]]`.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    data: &'a [f32],
    shape: [usize; 2],
    strides: [usize; 2],
}

impl<'a> Matrix<'a> {
    pub fn new(data: &'a [f32], rows: usize, columns: usize, stride: usize) -> Self {
        Self { data, shape: [rows, columns], strides: [stride, 1] }
    }

    pub fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let first = rows.start * self.strides[0] + columns.start * self.strides[1];
        Self { data: &self.data[first.min(self.data.len())..], shape: [rows.len(), columns.len()], ..self }
    }

    pub fn rows(self, rows: Range<usize>) -> Self {
        self.part(rows, 0..self.shape[1])
    }

    /// A row of a matrix that is not transposed.
    pub fn row(self, row: usize) -> &'a [f32] {
        &self.data[row * self.strides[0]..][..self.shape[1]]
    }

    pub fn t(self) -> Self {
        Self { shape: [self.shape[1], self.shape[0]], strides: [self.strides[1], self.strides[0]], ..self }
    }

    fn is_within_data(self) -> bool {
        (self.shape[0] - 1) * self.strides[0] + (self.shape[1] - 1) * self.strides[1] < self.data.len()
    }

    /// `out (+)= scale * self · other`, on this thread. `out` starts with the contiguous result. No side may be empty.
    pub fn times(self, other: Matrix, scale: f32, out: &mut [f32], accumulate: bool) {
        let ([m, k], n) = (self.shape, other.shape[1]);
        assert!(m * n * k > 0 && other.shape[0] == k && m * n <= out.len());
        assert!(self.is_within_data() && other.is_within_data());
        // SAFETY: the assertions keep all three matrices within their slices, and `out` is borrowed uniquely.
        unsafe {
            gemm::gemm(
                m,
                n,
                k,
                out.as_mut_ptr(),
                1,
                n as isize,
                accumulate,
                self.data.as_ptr(),
                self.strides[1] as isize,
                self.strides[0] as isize,
                other.data.as_ptr(),
                other.strides[1] as isize,
                other.strides[0] as isize,
                1.0,
                scale,
                false,
                false,
                false,
                gemm::Parallelism::None,
            );
        }
    }
}
