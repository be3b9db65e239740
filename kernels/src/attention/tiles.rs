//! The tables by which CUDA kernels find their work. `cuda/attention.cuh` reads them.
//!
//! Samples are cut into tiles of rows, and only tiles that exist are listed, so no work is launched for padding. The
//! order serves two ends. Long jobs must start first, or the last of them runs alone: samples are taken from the
//! longest. And tiles that run together should stream the same memory: a few samples at a time form a *band*, within
//! which the tiles that have the most to do under a causal mask come first.

use std::cmp::Reverse;

use candle_core::{Device, Result, Tensor};

/// The rows of a tile.
pub(super) const TILE: usize = 128;
/// A band takes samples until it has this many tiles: with a few heads, a couple for each multiprocessor.
const BAND_TILES: usize = 32;

/// u32 records of four fields: one for each sample, then one for each tile.
#[derive(Clone, Debug)]
pub(super) struct Tiles {
    pub table: Tensor,
    pub count: usize,
}

impl Tiles {
    pub fn new(lengths: &[usize], device: &Device) -> Result<Self> {
        let tiles = |sample: usize| lengths[sample].div_ceil(TILE);
        let mut records = Vec::new();
        let (mut start, mut count) = (0, 0);
        for (sample, &length) in lengths.iter().enumerate() {
            records.push([start, length, count, tiles(sample)]);
            start += length;
            count += tiles(sample);
        }

        let mut samples: Vec<usize> = (0..lengths.len()).collect();
        samples.sort_by_key(|&sample| Reverse(lengths[sample]));
        let mut band = Vec::new();
        for (index, &sample) in samples.iter().enumerate() {
            band.extend((0..tiles(sample)).map(|rank| (sample, rank)));
            if band.len() >= BAND_TILES || index + 1 == samples.len() {
                band.sort_by_key(|&(sample, rank)| Reverse(tiles(sample) - rank));
                let (band_start, band_length) = (records.len() - lengths.len(), band.len());
                records.extend(band.drain(..).map(|(sample, rank)| [sample, rank, band_start, band_length]));
            }
        }
        // CUDA has no empty allocations.
        records.push([0; 4]);
        let table = Tensor::from_iter(records.into_iter().flatten().map(|field| field as u32), device)?;
        Ok(Self { table, count })
    }
}
