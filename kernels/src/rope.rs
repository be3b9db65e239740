//! Rotary position embedding.

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::{check, cpu, empty, host};

/// The cosines and sines of one batch's tokens, which all layers share. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Rotation {
    /// f32 `[tokens, 2 * pairs]`: each token's cosines, then its sines.
    table: Tensor,
    pairs: Pairs,
}

/// Which elements of a head turn together. Those past the last pair stay as they are.
#[derive(Clone, Copy, Debug)]
pub struct Pairs {
    /// At least two elements for each pair.
    pub head_dim: usize,
    /// Whether pair `i` is `2i` and `2i + 1`, and not `i` and `i + pairs`.
    pub is_interleaved: bool,
    /// The factor of the elements that turn.
    pub scale: f32,
}

impl Pairs {
    fn halves(pairs: usize) -> Self {
        Self { head_dim: 2 * pairs, is_interleaved: false, scale: 1.0 }
    }
}

impl Rotation {
    /// Pair `i` of each head of token `t` turns by `positions[t] * inv_freq[i]`. The angle is an f32 product, as in
    /// transformers, whatever the compute type: bf16 cannot tell position 256 from 257.
    pub fn new(positions: &[u32], inv_freq: &[f32], device: &Device) -> Result<Self> {
        let pairs = inv_freq.len();
        if pairs == 0 {
            bail!("Rotation::new: inv_freq is empty, but a head has at least one pair to turn")
        }
        let table = empty((positions.len(), 2 * pairs), DType::F32, device)?;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(device)? {
            let (tokens, frequencies) = (positions.len(), crate::memory::upload(inv_freq, device)?);
            let (kernel, positions) = (gpu.kernel("rope", "rope_table", []), crate::memory::upload(positions, device)?);
            kernel.over(tokens * pairs, &[&positions, &frequencies, &table, &tokens, &pairs])?;
            return Ok(Self { table, pairs: Pairs::halves(pairs) });
        }
        host::write(&table, |table| {
            cpu::for_rows(table, 2 * pairs, |token, row: &mut [f32]| {
                for (pair, frequency) in inv_freq.iter().enumerate() {
                    (row[pairs + pair], row[pair]) = (positions[token] as f32 * frequency).sin_cos();
                }
            })
        })?;
        Ok(Self { table, pairs: Pairs::halves(pairs) })
    }

    /// That of some of its tokens.
    pub fn of_tokens(&self, tokens: &crate::Lookup) -> Result<Self> {
        Ok(Self { table: crate::embedding(&self.table, tokens)?, ..*self })
    }

    /// The same angles for other pairs than a whole head's two halves.
    pub fn with_pairs(self, pairs: Pairs) -> Self {
        Self { pairs, ..self }
    }

    /// The same, except that what turns also grows by a factor for each token.
    pub fn growing_by(self, factors: &[f32]) -> Result<Self> {
        let factors = crate::memory::upload(factors, self.table.device())?.unsqueeze(1)?;
        Ok(Self { table: self.table.broadcast_mul(&factors)?, ..self })
    }
}

/// Turns a row view `[tokens, heads * head_dim]` in place. Its last head may end with what turns, so a view that begins
/// inside the first head turns a later part of each.
pub fn rope(x: &Tensor, rotation: &Rotation) -> Result<()> {
    let _span = crate::profile::op("rope");
    turn("rope", x, rotation, 1.0)
}

/// The gradient of [`rope`], in place: the opposite turn.
pub fn rope_backward(dx: &Tensor, rotation: &Rotation) -> Result<()> {
    let _span = crate::profile::op("rope_backward");
    turn("rope_backward", dx, rotation, -1.0)
}

fn turn(op: &str, x: &Tensor, Rotation { table, pairs }: &Rotation, sign: f32) -> Result<()> {
    check::compute_type(op, x)?;
    check::typed(op, "the rotation", table, &[DType::F32], x)?;
    let rows = check::rows(op, "x", x)?;
    let ((tokens, turned), Pairs { head_dim, is_interleaved, scale }) = (table.dims2()?, *pairs);
    if rows.count != tokens || turned > head_dim || ![0, turned].contains(&(rows.width % head_dim)) {
        bail!("{op}: the rotation is for {tokens} tokens and heads of {head_dim}, but x has shape {:?}", x.dims())
    }
    #[cfg(feature = "cuda")]
    if let Some(gpu) = crate::cuda::Gpu::of(x.device())? {
        let kernel = gpu.kernel("rope", if is_interleaved { "rope_neighbours" } else { "rope_halves" }, [x]);
        let (heads, pairs, sine_scale) = (rows.width.div_ceil(head_dim), turned / 2, sign * scale);
        let count = tokens * heads * pairs;
        return kernel.over(count, &[x, table, &scale, &sine_scale, &tokens, &heads, &head_dim, &rows.stride, &pairs]);
    }
    let table = &*host::span::<f32>(table)?;
    host::write_span(x, |x| {
        cpu::for_rows(
            x,
            rows.stride,
            #[inline(always)]
            move |token, row: &mut [f32]| {
                let (cos, sin) = cpu::row(table, turned, token).split_at(turned / 2);
                let turn = |a: &mut f32, b: &mut f32, (cos, sin): (&f32, &f32)| {
                    let (cos, sin) = (scale * cos, sign * scale * sin);
                    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                };
                for head in row[..rows.width].chunks_mut(head_dim) {
                    if is_interleaved {
                        let pairs = head.as_chunks_mut().0.iter_mut().zip(cos.iter().zip(sin));
                        pairs.for_each(|([a, b], angle)| turn(a, b, angle));
                    } else {
                        let (first, second) = head.split_at_mut(turned / 2);
                        let pairs = first.iter_mut().zip(second).zip(cos.iter().zip(sin));
                        pairs.for_each(|((a, b), angle)| turn(a, b, angle));
                    }
                }
            },
        )
    })
}

/// [`rope`], as a new tensor.
pub fn twin(x: &Tensor, positions: &[u32], inv_freq: &[f32], layout: Pairs) -> Result<Tensor> {
    let ((tokens, width), pairs, head_dim) = (x.dims2()?, inv_freq.len(), layout.head_dim);
    let positions = Tensor::from_slice(positions, (tokens, 1, 1, 1), x.device())?.to_dtype(DType::F32)?;
    // A pair's two elements lie along this axis.
    let (shape, axis) = if layout.is_interleaved { ([pairs, 2], 3) } else { ([2, pairs], 2) };
    let angles = positions.broadcast_mul(&Tensor::new(inv_freq, x.device())?.unsqueeze(axis - 2)?)?;
    let [cos, sin] = [angles.cos()?, angles.sin()?].map(|of| (of * f64::from(layout.scale))?.to_dtype(x.dtype()));
    let (heads, cos, sin) = (x.reshape((tokens, width / head_dim, head_dim))?, cos?, sin?);
    let turned = heads.narrow(2, 0, 2 * pairs)?.reshape((tokens, width / head_dim, shape[0], shape[1]))?;
    let (a, b) = (turned.narrow(axis, 0, 1)?, turned.narrow(axis, 1, 1)?);
    let first = (a.broadcast_mul(&cos)? - b.broadcast_mul(&sin)?)?;
    let second = (b.broadcast_mul(&cos)? + a.broadcast_mul(&sin)?)?;
    let rest = (head_dim > 2 * pairs).then(|| heads.narrow(2, 2 * pairs, head_dim - 2 * pairs)).transpose()?;
    let parts: Vec<Tensor> = [Tensor::cat(&[first, second], axis)?.flatten_from(2)?].into_iter().chain(rest).collect();
    Tensor::cat(&parts, 2)?.reshape((tokens, width))
}
