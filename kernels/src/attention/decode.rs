//! Attention in generation: one new token of each sequence, against a cache.

use candle_core::{DType, Device, Result, Tensor, bail};
use rayon::prelude::*;

use super::{Attention, OP, Qkv, check_row_view};
use crate::{check, cpu, empty, host};

/// The rows of a cache that one sequence reads. `cuda/decode.cuh` has the same fields.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// The first of its prompt's, which follow each other, and which other sequences may read too.
    pub prompt_start: u32,
    /// Their number.
    pub prompt_length: u32,
    /// The first of its own. Each later one is as many rows further as there are sequences.
    pub own_start: u32,
    /// Their number, with the new token's.
    pub own_length: u32,
}

/// Each sequence's [`Span`], at a place on the device that stays the same, so that a recorded step can be replayed.
#[derive(Clone, Debug)]
pub struct Spans {
    words: Tensor,
    rows: usize,
}

impl Spans {
    /// For a cache of so many `rows`.
    pub fn new(spans: &[Span], rows: usize, device: &Device) -> Result<Self> {
        let own = Self { words: empty(4 * spans.len(), DType::U32, device)?, rows };
        own.set(spans).map(|()| own)
    }

    /// Replaces them, in all clones.
    pub fn set(&self, spans: &[Span]) -> Result<()> {
        let fits = |own: &Span| {
            let last = own.own_start as usize + (own.own_length as usize).saturating_sub(1) * spans.len();
            own.own_length > 0
                && last < self.rows
                && own.prompt_start as usize + own.prompt_length as usize <= self.rows
        };
        if self.rows > i32::MAX as usize || !spans.iter().all(fits) {
            bail!("{OP}: a sequence has no new token, or reaches past the cache's {} rows", self.rows)
        }
        let words = spans.iter().flat_map(|own| [own.prompt_start, own.prompt_length, own.own_start, own.own_length]);
        crate::overwrite(&self.words, &Vec::from_iter(words))
    }
}

impl Attention {
    /// The output for one token of each sequence, which sees all of its span. Its key and value are first written to the
    /// last row of that in `cache`, which has the keys and the values.
    pub fn decode(&self, qkv: &Qkv, cache: &[Tensor; 2], spans: &Spans) -> Result<Tensor> {
        let _span = crate::profile::op("attention_decode");
        self.check(qkv)?;
        if self.bias.is_some() || self.dropout.is_some() || self.keys.tokens() != self.queries.tokens() {
            bail!("{OP}: a cache goes with neither a bias nor dropout, and takes a key for each query")
        }
        check::typed(OP, "the spans", &spans.words, &[DType::U32], &qkv.q)?;
        check::shape(OP, "the spans", &spans.words, &[4 * self.queries.tokens()])?;
        for (all, new) in cache.iter().zip([&qkv.k, &qkv.v]) {
            check_row_view("the cache", all, &[spans.rows, new.dim(1)?], new)?;
            check::contiguous(OP, "the cache", all)?;
            check::apart(OP, "the cache", all, [&qkv.q, &qkv.k, &qkv.v])?;
        }
        let out = empty(&self.output_dims(), qkv.q.dtype(), qkv.q.device())?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(out.device())? {
            return cuda::decode(&gpu, self, qkv, cache, spans, &out).map(|()| out);
        }
        self.decode_on_cpu(qkv, cache, &spans.words.to_vec1()?, &out).map(|()| out)
    }

    fn decode_on_cpu(&self, qkv: &Qkv, cache: &[Tensor; 2], spans: &[u32], out: &Tensor) -> Result<()> {
        let sequences = spans.len() / 4;
        let rows_of = |sequence: usize| {
            let [start, prompt, own_start, own] = [0, 1, 2, 3].map(|word| spans[4 * sequence + word] as usize);
            let row = move |key| if key < prompt { start + key } else { own_start + (key - prompt) * sequences };
            self.visible((prompt + own - 1) as isize, prompt + own).map(row)
        };
        for (all, new) in cache.iter().zip([&qkv.k, &qkv.v]) {
            let (check::Rows { width, stride, .. }, new) = (check::rows(OP, "a key", new)?, host::span::<f32>(new)?);
            host::write(all, |all: &mut [f32]| {
                for (sequence, row) in (0..sequences).filter_map(|own| Some((own, rows_of(own).next_back()?))) {
                    all[row * width..][..width].copy_from_slice(&new[sequence * stride..][..width]);
                }
            })?;
        }
        let (stride, sinks) =
            (check::rows(OP, "q", &qkv.q)?.stride, self.sinks.as_ref().map(|own| own.to_vec2::<f32>()).transpose()?);
        let [q, keys, values] = [&qkv.q, &cache[0], &cache[1]].map(host::span::<f32>);
        let (q, keys, values) = (&*q?, &*keys?, &*values?);
        let attend = |sequence: usize, head: usize, out: &mut [f32]| {
            let query = &q[sequence * stride + head * self.head_dim..][..self.head_dim];
            let slots = Vec::from_iter(rows_of(sequence).map(|row| row * self.kv_heads + head / self.group()));
            let score = |&slot: &usize| {
                let score = cpu::dot(query, cpu::row(keys, self.head_dim, slot)) * self.scale;
                self.cap.map_or(score, |cap| cap * cpu::tanh(score / cap))
            };
            let scores = Vec::from_iter(slots.iter().map(score).chain(sinks.as_ref().map(|all| all[head][0])));
            let max = cpu::max_of(&scores, |score| score);
            let total = cpu::sum_of(&scores, |score| cpu::exp(score - max).into()) as f32;
            for (slot, score) in slots.into_iter().zip(scores) {
                let weight = cpu::exp(score - max) / total;
                out.iter_mut()
                    .zip(cpu::row(values, self.value_dim, slot))
                    .for_each(|(out, value)| *out += weight * value);
            }
        };
        host::write(out, |out: &mut [f32]| {
            let heads = out.par_chunks_mut(self.value_dim).enumerate();
            heads.for_each(|(index, out)| attend(index / self.heads, index % self.heads, out))
        })
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use super::*;
    use crate::cuda::{Argument, Gpu, Grid, HeadView, address, address_or_null};

    /// `Decode` of `cuda/decode.cuh`.
    #[repr(C)]
    struct Decode {
        views: [HeadView; 6],
        spans: u64,
        sinks: u64,
        sizes: [i32; 4],
        scale: f32,
        cap: f32,
    }

    impl Argument for Decode {}

    pub fn decode(
        gpu: &Gpu,
        own: &Attention,
        qkv: &Qkv,
        cache: &[Tensor; 2],
        spans: &Spans,
        out: &Tensor,
    ) -> Result<()> {
        let (&Attention { heads, kv_heads, head_dim, value_dim, .. }, sequences) = (own, out.dim(0)?);
        let (key, value) = (|of| HeadView::of(of, head_dim), |of| HeadView::of(of, value_dim));
        let window = own.window.unwrap_or(usize::MAX).min(i32::MAX as usize);
        let problem = Decode {
            views: [key(&qkv.q)?, key(&qkv.k)?, value(&qkv.v)?, value(out)?, key(&cache[0])?, value(&cache[1])?],
            spans: address(&spans.words)?,
            sinks: address_or_null(own.sinks.as_ref())?,
            sizes: [heads, kv_heads, sequences, window].map(|size| size as i32),
            scale: own.scale,
            cap: own.cap.unwrap_or(0.0),
        };
        let width = head_dim.max(value_dim).next_power_of_two().max(64);
        if out.dtype() == DType::F32 || width > 256 || !problem.views.iter().all(HeadView::is_aligned) {
            let grid = Grid { shared_bytes: 4 * value_dim, ..Grid::new(sequences * heads, 32) };
            return gpu.kernel("decode_general", "decode", [out]).launch(grid, &[&problem]);
        }
        // Two tiles for each of four warps, and the queries.
        let shared_bytes = 2 * width * (8 * if width == 64 { 32 } else { 16 } + 16);
        let grid = Grid { blocks: [sequences * kv_heads, own.group().div_ceil(8), 1], threads: 128, shared_bytes };
        let file = if out.dtype() == DType::F16 { "decode_f16_mma" } else { "decode_mma" };
        gpu.kernel(file, &format!("decode_{width}"), []).launch(grid, &[&problem])
    }
}
