//! The tensors' names, order and types in a GGUF file.

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Result, Tensor, bail};
use candle_zero::Weights;
use rayon::prelude::*;

use super::Shape;

/// What the matrices are stored in. Vectors stay in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GgufType {
    /// 32 bits.
    F32,
    /// 16 bits.
    F16,
    /// 16 bits with the range of f32.
    BF16,
    /// 8.5 bits.
    Q8,
    /// `Q4_K_M`: 4.5 bits, and 6.6 for the head and for half of the values' and the down projections.
    Q4Medium,
}

impl GgufType {
    /// As llama.cpp has it, in lower case.
    pub fn name(self) -> &'static str {
        ["f32", "f16", "bf16", "q8_0", "q4_k_m"][self as usize]
    }

    /// `general.file_type`.
    pub(super) fn number(self) -> u32 {
        [0, 1, 32, 7, 15][self as usize]
    }

    /// For a matrix with rows of this `width`: the first type whose blocks divide it.
    fn of_matrix(self, width: usize, matters_most: bool) -> GgmlDType {
        let choices: &[_] = match self {
            Self::F32 => &[GgmlDType::F32],
            Self::F16 => &[GgmlDType::F16],
            Self::BF16 => &[GgmlDType::BF16],
            Self::Q8 => &[GgmlDType::Q8_0],
            Self::Q4Medium if matters_most => &[GgmlDType::Q6K, GgmlDType::Q8_0],
            Self::Q4Medium => &[GgmlDType::Q4K, GgmlDType::Q5_0],
        };
        choices.iter().copied().find(|own| width.is_multiple_of(own.block_size())).unwrap_or(GgmlDType::F16)
    }
}

const OF_LAYER: [(&str, &str); 11] = [
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

pub(super) fn convert(
    weights: &Weights,
    shape: &Shape,
    rope_divisors: Option<&Tensor>,
    kind: GgufType,
) -> Result<Vec<(String, QTensor)>> {
    let (layers, eighth) = (shape.layers, shape.layers / 8);
    let ends = [
        ("model.embed_tokens", "token_embd", shape.is_tied),
        ("model.norm", "output_norm", false),
        ("lm_head", "output", true),
    ];
    let ends = ends
        .into_iter()
        .take(3 - usize::from(shape.is_tied))
        .map(|(from, to, most)| (from.to_owned(), to.to_owned(), most));
    let of_layer = |layer: usize| {
        let gets_more = layer < eighth || layer >= 7 * layers / 8 || (layer - eighth) % 3 == 2;
        OF_LAYER.map(|(from, to)| {
            (
                format!("model.layers.{layer}.{from}"),
                format!("blk.{layer}.{to}"),
                gets_more && ["attn_v", "ffn_down"].contains(&to),
            )
        })
    };
    let modules = ends.chain((0..layers).flat_map(of_layer));
    let all = modules.flat_map(|(from, to, most)| {
        ["weight", "bias"].map(|end| (format!("{from}.{end}"), format!("{to}.{end}"), most))
    });
    let convert = |(from, to, matters_most): (String, String, bool)| {
        let mut values = weights.whole(&from)?;
        if shape.interleaves && (from.contains("q_proj") || from.contains("k_proj")) {
            let rows = values.dim(0)?;
            values = values
                .reshape((rows / shape.head_dim, 2, shape.head_dim / 2, ()))?
                .transpose(1, 2)?
                .reshape(values.shape())?;
        }
        let dtype = if let [_, width] = *values.dims() { kind.of_matrix(width, matters_most) } else { GgmlDType::F32 };
        if dtype == GgmlDType::F16 && values.abs()?.max_all()?.to_scalar::<f32>()? > 65504.0 {
            bail!("{from} has values past the range of f16: give --dtype bf16");
        }
        Ok((to, QTensor::quantize(&values, dtype)?))
    };
    let present = Vec::from_iter(all.filter(|(from, ..)| weights.shape(from).is_some()));
    let divisors =
        rope_divisors.map(|own| Ok(("rope_freqs.weight".to_owned(), QTensor::quantize(own, GgmlDType::F32)?)));
    present.into_par_iter().map(convert).chain(divisors).collect()
}
