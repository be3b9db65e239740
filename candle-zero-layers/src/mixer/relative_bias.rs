//! T5's position bias as a table by distance, from which attention reads it: no length x length tensor exists.

use candle_core::{DType, Device, Result, Tensor};
use candle_zero::Param;
use candle_zero_kernels::{self as kernels, Lookup, Target};

/// A learned bias of attention's scores, by the distance from query to key.
#[derive(Clone)]
pub struct RelativeBias {
    /// `[buckets, heads]`.
    table: Param,
    /// The bucket of each distance from `-max_distance` to `max_distance`; farther keys share the outermost ones.
    buckets: Lookup,
}

impl RelativeBias {
    /// `table` is `[buckets, heads]`. All layers of a stack use it, so it stays gathered.
    pub fn new(table: Param, max_distance: usize, bidirectional: bool, device: &Device) -> Result<Self> {
        let reach = max_distance as i64;
        let buckets: Vec<u32> =
            (-reach..=reach).map(|offset| bucket(offset, table.dims()[0], max_distance, bidirectional)).collect();
        Ok(Self { table: table.into_table().in_root(), buckets: Lookup::new(&buckets, device)? })
    }

    /// For a [`Pass`](crate::Pass): `[heads, distances]` in f32.
    pub fn apply(&self) -> Result<Tensor> {
        let Self { table, buckets } = self.clone();
        candle_zero::apply_fn([&self.table], &[], |_, _| {
            let by_distance = kernels::embedding(&table.weight()?, &buckets)?;
            Ok((by_distance.t()?.force_contiguous()?.to_dtype(DType::F32)?, move |dy: Tensor| {
                let Some(target) = table.gradient()? else { return Ok(Vec::new()) };
                let sums = Target { tensor: kernels::empty(table.dims(), DType::F32, dy.device())?, accumulate: false };
                kernels::embedding_backward(&dy.t()?.force_contiguous()?, &buckets, None, &sums)?;
                kernels::store(&sums.tensor, None, &target).map(|()| Vec::new())
            }))
        })
    }
}

/// The bucket of a key `offset` positions after its query: exact for near keys, logarithmic for far ones.
fn bucket(offset: i64, buckets: usize, max_distance: usize, bidirectional: bool) -> u32 {
    let per_side = if bidirectional { buckets / 2 } else { buckets };
    let side = if bidirectional && offset > 0 { per_side } else { 0 };
    let distance = if bidirectional { offset.abs() } else { (-offset).max(0) } as usize;
    let exact = per_side / 2;
    if distance < exact {
        return (side + distance) as u32;
    }
    // In f32 as in transformers, since a bucket's edge can fall on a whole number.
    let share = (distance as f32 / exact as f32).ln() / (max_distance as f64 / exact as f64).ln() as f32;
    (side + (exact + (share * (per_side - exact) as f32) as usize).min(per_side - 1)) as u32
}

#[cfg(test)]
mod tests {
    use super::bucket;

    #[test]
    fn bucket_edges_are_those_of_transformers() {
        // The nearest distance of each bucket, from `T5Attention._relative_position_bucket` with 32 buckets and 128.
        let edges = |bidirectional| {
            let of = |distance: i64| bucket(-distance, 32, 128, bidirectional);
            (1..=200).filter(|&distance| of(distance) != of(distance - 1)).collect::<Vec<_>>()
        };
        assert_eq!(edges(true), [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91]);
        assert_eq!(
            edges(false),
            [
                1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77,
                87, 99, 113
            ]
        );
        assert_eq!([bucket(1, 32, 128, true), bucket(200, 32, 128, true), bucket(5, 32, 128, false)], [17, 31, 0]);
    }
}
