//! Attention and its gradients against the twin's autograd.

use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels::{Attention, Dropout, Qkv, Segments, twin};

use crate::support::{Backend, assert_close, backends, in_each_form, on_host, random, tracked, values};

#[derive(Clone, Copy, Debug)]
struct Case {
    queries: &'static [usize],
    keys: &'static [usize],
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    /// If it is not `head_dim`.
    value_dim: Option<usize>,
    cap: Option<f32>,
    has_sinks: bool,
    causal: bool,
    window: Option<usize>,
    radius: Option<usize>,
    /// How far the bias's first entry lies below the others.
    cliff: f32,
    dropout: Option<f32>,
    /// Columns of NaN before and after the operands in their buffers. An odd number spoils the alignment.
    margin: usize,
}

const MIXED: &[usize] = &[63, 1, 200, 0, 65];
const PLAIN: Case = Case {
    queries: MIXED,
    keys: MIXED,
    heads: 2,
    kv_heads: 2,
    head_dim: 64,
    value_dim: None,
    cap: None,
    has_sinks: false,
    causal: false,
    window: None,
    radius: None,
    cliff: 0.0,
    dropout: None,
    margin: 8,
};
const CAUSAL: Case = Case { causal: true, heads: 4, ..PLAIN };
/// Long enough for whole tiles that are unmasked, skipped, or beyond the bias's radius.
const LONG: Case = Case { queries: &[530, 128], keys: &[530, 128], ..PLAIN };
const UNEQUAL: Case = Case { queries: &[1, 70, 140, 3, 0], keys: &[300, 261, 5, 0, 9], ..PLAIN };

/// The output, then the gradients of q, k, v and, if there are any, the bias or the sinks.
type Results = Vec<Tensor>;

impl Case {
    fn attention(&self, device: &Device) -> Result<Attention> {
        let queries = Segments::new(self.queries, device)?;
        let bias = |radius: usize| {
            let cliff = (0..=2 * radius).map(|entry| if entry == 0 { self.cliff } else { 0.0 });
            let bias = (random((self.heads, 2 * radius + 1), 5)? * 2.0)?;
            bias.broadcast_sub(&Tensor::from_iter(cliff, &Device::Cpu)?)?.to_device(device)
        };
        let token_keys = Tensor::from_iter((0..queries.tokens() as u32).map(|token| token * 7 + 1), device)?;
        Ok(Attention {
            heads: self.heads,
            first_head: 5,
            kv_heads: self.kv_heads,
            head_dim: self.head_dim,
            value_dim: self.value_dim(),
            cap: self.cap,
            sinks: self
                .has_sinks
                .then(|| random((self.heads, 1), 6)?.affine(3.0, 3.0)?.to_device(device))
                .transpose()?,
            // Scores of about 2, so that the softmax is far from uniform.
            scale: 6.0 / (self.head_dim as f32).sqrt(),
            queries,
            keys: Segments::new(self.keys, device)?,
            causal: self.causal,
            window: self.window,
            bias: self.radius.map(bias).transpose()?,
            dropout: self.dropout.map(|rate| Dropout { rate, token_keys, place: 3 }),
        })
    }

    fn value_dim(&self) -> usize {
        self.value_dim.unwrap_or(self.head_dim)
    }

    /// Columns of one buffer, which comes second.
    fn operands(&self, fill: impl Fn(usize, usize) -> Result<Tensor>) -> Result<(Qkv, Tensor)> {
        let [queries, keys] = [self.queries, self.keys].map(|lengths| lengths.iter().sum::<usize>());
        let (width, kv_width) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
        let value_width = self.kv_heads * self.value_dim();
        let buffer = fill(queries.max(keys).max(1), width + kv_width + value_width)?;
        let view = |rows, first, width| buffer.narrow(1, self.margin + first, width)?.narrow(0, 0, rows);
        let (q, k, v) =
            (view(queries, 0, width)?, view(keys, width, kv_width)?, view(keys, width + kv_width, value_width)?);
        Ok((Qkv { q, k, v }, buffer))
    }

    /// Random q, k, v and gradient of the output.
    fn inputs(&self, backend: &Backend) -> Result<(Qkv, Tensor)> {
        let (qkv, _) = self.operands(|rows, width| {
            let margin = Tensor::full(f32::NAN, (rows, self.margin), &Device::Cpu)?.contiguous()?;
            backend.place(&Tensor::cat(&[&margin, &random((rows, width), 1)?, &margin], 1)?)
        })?;
        let d_output = backend.random((qkv.q.dim(0)?, self.heads * self.value_dim()), 2)?;
        Ok((qkv, d_output))
    }

    fn fused(&self, backend: &Backend) -> Result<Results> {
        let attention = self.attention(&backend.device)?;
        let (qkv, d_output) = self.inputs(backend)?;
        let (grads, buffer) = self.operands(|rows, width| backend.poisoned((rows, width + 2 * self.margin)))?;
        let (output, lse) = attention.forward(&qkv)?;
        let bias_grad = attention.backward(&qkv, &output, &lse, &d_output, &grads)?;
        let written = values(&buffer)?.iter().filter(|value| !value.is_nan()).count();
        assert_eq!(
            written,
            grads.q.elem_count() + grads.k.elem_count() + grads.v.elem_count(),
            "{self:?} on {backend:?}: finite results"
        );
        Ok([output, grads.q, grads.k, grads.v].into_iter().chain(bias_grad).collect())
    }

    fn expected(&self, backend: &Backend) -> Result<Results> {
        let (qkv, d_output) = self.inputs(backend)?;
        let mut attention = self.attention(&Device::Cpu)?;
        let inputs = [&qkv.q, &qkv.k, &qkv.v].into_iter().chain(&attention.bias).chain(&attention.sinks);
        let inputs: Vec<Tensor> = inputs.map(|input| Ok(tracked(input)?.into_inner())).collect::<Result<_>>()?;
        *if self.has_sinks { &mut attention.sinks } else { &mut attention.bias } = inputs.get(3).cloned();
        let qkv = Qkv { q: inputs[0].clone(), k: inputs[1].clone(), v: inputs[2].clone() };
        let output = twin::attention(&attention, &qkv)?;
        let grads = (&output * on_host(&d_output)?)?.sum_all()?.backward()?;
        let grads = inputs.iter().map(|input| grads.get(input).expect("every input has a gradient").clone());
        Ok([output].into_iter().chain(grads).collect())
    }

    fn matches_twin(&self) -> Result<()> {
        for backend in backends()? {
            let expected = self.expected(&backend)?;
            // The tensor cores take probabilities and their gradients in 16 bits: a second rounding.
            let tolerance = 2.0 * backend.tolerance();
            for (form, actual) in in_each_form(&backend, || self.fused(&backend))? {
                assert_eq!(actual.len(), expected.len());
                for ((name, actual), expected) in
                    ["output", "dq", "dk", "dv", "dbias"].iter().zip(actual).zip(&expected)
                {
                    assert_close(&format!("{name} of {self:?}, {form} on {backend:?}"), &actual, expected, tolerance)?;
                }
            }
        }
        Ok(())
    }

    fn matches_twin_at(self, head_dims: &[usize]) -> Result<()> {
        head_dims.iter().try_for_each(|&head_dim| Self { head_dim, ..self }.matches_twin())
    }
}

const SIZES: &[usize] = &[7, 64, 128];

#[test]
fn bidirectional() -> Result<()> {
    PLAIN.matches_twin_at(SIZES)
}

#[test]
fn causal_with_grouped_heads() -> Result<()> {
    CAUSAL.matches_twin_at(SIZES)?;
    Case { causal: true, heads: 3, kv_heads: 1, ..LONG }.matches_twin_at(&[64, 128])
}

#[test]
fn windows() -> Result<()> {
    Case { window: Some(2), ..CAUSAL }.matches_twin_at(SIZES)?;
    Case { window: Some(3), ..PLAIN }.matches_twin_at(SIZES)?;
    Case { window: Some(65), ..LONG }.matches_twin_at(&[64, 128])?;
    Case { causal: true, window: Some(270), ..LONG }.matches_twin_at(&[64, 128])
}

#[test]
fn unequal_query_and_key_lengths() -> Result<()> {
    UNEQUAL.matches_twin_at(SIZES)?;
    Case { causal: true, ..UNEQUAL }.matches_twin_at(SIZES)?;
    Case { causal: true, window: Some(40), radius: Some(9), ..UNEQUAL }.matches_twin_at(SIZES)
}

#[test]
fn relative_bias() -> Result<()> {
    Case { radius: Some(5), ..PLAIN }.matches_twin_at(SIZES)?;
    Case { radius: Some(300), ..CAUSAL }.matches_twin_at(&[10, 64])?;
    Case { radius: Some(128), ..LONG }.matches_twin_at(&[64, 128])
}

/// A softmax that takes the keys in blocks must rescale what it has summed: a little, or past what f16 or f32 holds.
#[test]
fn later_keys_far_outweigh_earlier_ones() -> Result<()> {
    for cliff in [9.0, 12.0, 200.0] {
        Case { causal: true, radius: Some(70), cliff, ..LONG }.matches_twin_at(&[64, 128])?;
    }
    Ok(())
}

#[test]
fn dropout() -> Result<()> {
    Case { dropout: Some(0.3), ..UNEQUAL }.matches_twin_at(SIZES)?;
    Case { dropout: Some(0.1), radius: Some(20), window: Some(150), ..CAUSAL }.matches_twin_at(SIZES)
}

#[test]
fn awkward_head_sizes_and_alignments() -> Result<()> {
    let case = Case { queries: &[70, 131], keys: &[70, 131], radius: Some(4), heads: 2, kv_heads: 1, ..CAUSAL };
    case.matches_twin_at(&[1, 8, 10, 40, 80, 256, 300])?;
    Case { margin: 3, ..case }.matches_twin()
}

#[test]
fn wide_heads() -> Result<()> {
    Case { heads: 2, kv_heads: 1, ..CAUSAL }.matches_twin_at(&[136, 256, 512])?;
    Case { causal: true, window: Some(270), heads: 2, kv_heads: 1, ..LONG }.matches_twin_at(&[256])?;
    Case { heads: 1, kv_heads: 1, ..UNEQUAL }.matches_twin_at(&[256, 264])?;
    Case { dropout: Some(0.2), window: Some(40), ..UNEQUAL }.matches_twin_at(&[192])
}

#[test]
fn values_of_another_size_than_keys() -> Result<()> {
    for (head_dim, value_dim) in [(11, 7), (64, 32), (48, 128), (192, 128), (40, 272)] {
        Case { head_dim, value_dim: Some(value_dim), heads: 2, kv_heads: 1, ..CAUSAL }.matches_twin()?;
    }
    Ok(())
}

#[test]
fn soft_caps() -> Result<()> {
    Case { cap: Some(3.0), heads: 2, kv_heads: 1, ..CAUSAL }.matches_twin_at(&[7, 64, 128, 256])?;
    Case { cap: Some(50.0), window: Some(40), causal: true, ..UNEQUAL }.matches_twin_at(&[128, 256])?;
    Case { cap: Some(2.0), dropout: Some(0.2), ..UNEQUAL }.matches_twin()
}

#[test]
fn sinks() -> Result<()> {
    Case { has_sinks: true, window: Some(9), ..CAUSAL }.matches_twin_at(&[7, 64, 256])?;
    Case { has_sinks: true, causal: true, dropout: Some(0.2), ..UNEQUAL }.matches_twin()
}

/// More work items than a GPU has multiprocessors.
#[test]
fn many_samples_and_heads() -> Result<()> {
    const LENGTHS: &[usize] = &[9, 130, 17, 2, 5, 31, 8, 3, 12, 7, 1, 4, 20, 6, 11, 2, 9, 14, 3, 5];
    let case = Case { queries: LENGTHS, keys: LENGTHS, heads: 22, kv_heads: 11, head_dim: 16, ..CAUSAL };
    case.matches_twin_at(&[16, 136])?;
    Case { head_dim: 72, radius: Some(6), dropout: Some(0.2), ..case }.matches_twin()
}

#[test]
fn no_queries_or_no_keys_give_zeros() -> Result<()> {
    for backend in backends()? {
        for (queries, keys) in [(&[][..], &[][..]), (&[0][..], &[3][..]), (&[3][..], &[0][..])] {
            for result in (Case { queries, keys, radius: Some(2), ..PLAIN }).fused(&backend)? {
                assert!(values(&result)?.iter().all(|&value| value == 0.0), "{queries:?} by {keys:?} on {backend:?}");
            }
        }
    }
    Ok(())
}

#[test]
fn runs_give_the_same_bits() -> Result<()> {
    let case = Case { causal: true, kv_heads: 1, ..LONG };
    let run = |backend: &Backend| case.fused(backend)?.iter().map(values).collect::<Result<Vec<_>>>();
    for backend in backends()? {
        for (form, same) in in_each_form(&backend, || Ok(run(&backend)? == run(&backend)?))? {
            assert!(same, "{form} on {backend:?}");
        }
    }
    Ok(())
}

/// Holds the twin itself to the definitions of positions, windows and the bias.
#[test]
fn a_worked_example() -> Result<()> {
    let device = &Device::Cpu;
    let case = Case { queries: &[2], keys: &[4], heads: 1, kv_heads: 1, head_dim: 1, window: Some(3), ..CAUSAL };
    let bias = Tensor::new(&[[1f32, 2.0, 100.0]], device)?.log()?;
    let attention = Attention { bias: Some(bias), ..case.attention(device)? };
    let v = Tensor::new(&[[4f32], [8.0], [16.0], [32.0]], device)?;
    let qkv = Qkv { q: Tensor::zeros((2, 1), DType::F32, device)?, k: v.clone(), v };
    // The queries sit at positions 2 and 3. Each weighs the two keys before it by 1 and its own by 2.
    let expected = Tensor::new(&[[(4f32 + 8.0 + 32.0) / 4.0], [(8.0 + 16.0 + 64.0) / 4.0]], device)?;
    assert_close("fused", &attention.forward(&qkv)?.0, &expected, 1e-6)?;
    assert_close("twin", &twin::attention(&attention, &qkv)?, &expected, 1e-6)
}

#[test]
fn bad_settings_are_refused() -> Result<()> {
    let device = &Device::Cpu;
    let good = PLAIN.attention(device)?;
    let (qkv, d_output) = PLAIN.inputs(&Backend { device: Device::Cpu, dtype: DType::F32 })?;
    for (attention, message) in [
        (Attention { kv_heads: 0, ..good.clone() }, "evenly"),
        (Attention { head_dim: 32, ..good.clone() }, "q must have shape"),
        (Attention { scale: 0.0, ..good.clone() }, "scale"),
        (Attention { cap: Some(0.0), ..good.clone() }, "cap"),
        (Attention { window: Some(0), ..good.clone() }, "at least one key"),
        (Attention { keys: Segments::new(&[329], device)?, ..good.clone() }, "samples"),
        (Attention { bias: Some(random((2, 4), 0)?), ..good.clone() }, "2R + 1"),
    ] {
        let error = attention.forward(&qkv).expect_err(message).to_string();
        assert!(error.contains(message), "{error}");
    }
    let (output, lse) = good.forward(&qkv)?;
    let error = good.backward(&qkv, &output, &lse, &d_output, &qkv).expect_err("gradients over their inputs");
    assert!(error.to_string().contains("share its storage"), "{error}");
    Ok(())
}
