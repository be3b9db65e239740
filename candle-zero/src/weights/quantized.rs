//! Tensors that files hold in few bits with scales beside them, and that are read as the bf16 which they stand for.
//!
//! | Format | In the file | Read as |
//! | --- | --- | --- |
//! | MXFP4 | `X_blocks` u8 `[experts, outputs, inputs / 32, 16]`, `X_scales` u8 `[experts, outputs, inputs / 32]` | `X` `[experts, inputs, outputs]` |
//! | FP8 | `X.weight` e4m3, and `X.weight_scale_inv` for the whole or for each 128 x 128 | `X.weight` |

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Shape, Tensor};
use half::bf16;

use super::{Source, Stored};

const FP8_BLOCK: usize = 128;
const MXFP4_BLOCK: usize = 32;
/// By the three low bits. The fourth is the sign.
const FP4: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

pub(super) struct Quantized {
    pub codes: Stored,
    pub scales: Stored,
}

/// Replaces each such pair of tensors by what it stands for. Any other stays, and is refused if a model asks for it.
pub(super) fn join(all: &mut BTreeMap<String, Stored>) {
    let pair = |name: &String| {
        let (joined, codes, unneeded) = match name.strip_suffix("_scales") {
            Some(stem) => (stem.to_owned(), format!("{stem}_blocks"), String::new()),
            None => {
                let module = name.strip_suffix(".weight_scale_inv")?;
                (format!("{module}.weight"), format!("{module}.weight"), format!("{module}.activation_scale"))
            }
        };
        let own = Quantized { codes: all.get(&codes)?.clone(), scales: all[name].clone() };
        let (shape, file, origin) = (own.shape()?, own.codes.file.clone(), own.codes.origin.clone());
        let stored = Stored { origin, ..Stored::new(shape, DType::BF16, &file, Source::Quantized(Arc::new(own))) };
        Some((joined, stored, [name.clone(), codes, unneeded]))
    };
    for (name, stored, parts) in all.keys().filter_map(pair).collect::<Vec<_>>() {
        parts.iter().for_each(|part| drop(all.remove(part)));
        all.insert(name, stored);
    }
}

impl Quantized {
    /// `None` unless the two fit one of the formats.
    fn shape(&self) -> Option<Shape> {
        let (Self { codes, scales }, scale_dims) = (self, self.scales.shape.dims());
        match (codes.dtype, codes.shape.dims()) {
            (DType::U8, &[experts, outputs, blocks, 16]) if scales.dtype == DType::U8 => {
                (scale_dims == [experts, outputs, blocks]).then(|| (experts, blocks * MXFP4_BLOCK, outputs).into())
            }
            (DType::F8E4M3, &[rows, columns]) if super::is_trainable(scales.dtype) => {
                let by_blocks = [rows, columns].map(|len| len.div_ceil(FP8_BLOCK));
                (scales.shape.elem_count() == 1 || scale_dims == by_blocks).then(|| codes.shape.clone())
            }
            _ => None,
        }
    }

    pub fn values(&self, range: Range<usize>) -> Result<Tensor> {
        let mut values = Vec::with_capacity(range.len());
        match *self.codes.shape.dims() {
            [_, outputs, blocks, _] => self.push_mxfp4(range, outputs, blocks, &mut values)?,
            _ => self.push_fp8(range, &mut values)?,
        }
        Tensor::new(values, &Device::Cpu)
    }

    fn push_mxfp4(&self, range: Range<usize>, outputs: usize, blocks: usize, values: &mut Vec<bf16>) -> Result<()> {
        let each = outputs * blocks * MXFP4_BLOCK;
        for expert in range.start / each..range.end.div_ceil(each) {
            let bytes = |of: &Stored, len: usize| of.values(expert * len..(expert + 1) * len)?.to_vec1::<u8>();
            let (codes, scales) = (bytes(&self.codes, each / 2)?, bytes(&self.scales, each / MXFP4_BLOCK)?);
            let powers: [f32; 256] = std::array::from_fn(|scale| 2f32.powi(scale as i32 - 127));
            let own =
                range.start.max(expert * each) - expert * each..range.end.min((expert + 1) * each) - expert * each;
            values.extend(own.map(|at| {
                let stored = at % outputs * blocks * MXFP4_BLOCK + at / outputs;
                let code = codes[stored / 2] >> (stored % 2 * 4);
                let size = FP4[usize::from(code & 7)] * powers[usize::from(scales[stored / MXFP4_BLOCK])];
                bf16::from_f32(if code & 8 == 0 { size } else { -size })
            }));
        }
        Ok(())
    }

    fn push_fp8(&self, range: Range<usize>, values: &mut Vec<bf16>) -> Result<()> {
        let floats = |of: &Stored, range| of.values(range)?.to_dtype(DType::F32)?.to_vec1::<f32>();
        let (scales, width) = (floats(&self.scales, 0..self.scales.shape.elem_count())?, self.codes.shape.dim(1)?);
        let block = |at: usize| at / width / FP8_BLOCK * width.div_ceil(FP8_BLOCK) + at % width / FP8_BLOCK;
        let scaled = |(code, at): (f32, usize)| bf16::from_f32(code * scales[block(at).min(scales.len() - 1)]);
        values.extend(floats(&self.codes, range.clone())?.into_iter().zip(range).map(scaled));
        Ok(())
    }
}
