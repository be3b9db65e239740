//! The adapters' share of a linear layer's forward and backward.

use candle_core::{DType, Result, Tensor};
use candle_zero::{Adapter, Param};
use candle_zero_kernels::{self as kernels, Dropout, Target};

use crate::DropoutKeys;
use crate::factor::Factor;
use crate::tokens::dropped;

/// The [LoRA](candle_zero::Lora) adapters of a [`Linear`](super::Linear)'s parts.
#[derive(Clone, Debug)]
pub(super) struct Adapters {
    /// At least one.
    layers: Vec<Adapter>,
    scale: Factor,
}

fn columns(adapter: &Adapter, y: &Tensor) -> Result<Tensor> {
    y.narrow(1, adapter.outputs.start, adapter.outputs.len())
}

/// Adapters that see the same input, so that their `A` matrices take one GEMM.
struct Stack<'a> {
    a: Param,
    layers: &'a [Adapter],
    dropout: Option<Dropout>,
}

impl Stack<'_> {
    /// Each adapter with its columns of what lies between `A` and `B`.
    fn split(&self, inner: &Tensor) -> Result<Vec<(&Adapter, Tensor)>> {
        let rank = inner.dim(1)? / self.layers.len();
        (0..).step_by(rank).zip(self.layers).map(|(first, layer)| Ok((layer, inner.narrow(1, first, rank)?))).collect()
    }
}

impl Adapters {
    pub fn of(layers: Vec<Adapter>) -> Option<Self> {
        Some(Self { scale: Factor::new(layers.first()?.scale), layers })
    }

    /// Those of several layers, each of which comes with the number of its outputs.
    pub fn join<'a>(parts: impl Iterator<Item = (Option<&'a Self>, usize)>) -> Option<Self> {
        let (mut layers, mut first) = (Vec::new(), 0);
        for (own, outputs) in parts {
            for mut layer in own.into_iter().flat_map(|own| own.layers.clone()) {
                layer.outputs = first + layer.outputs.start..first + layer.outputs.end;
                layers.push(layer);
            }
            first += outputs;
        }
        Self::of(layers)
    }

    pub fn params(&self) -> impl Iterator<Item = &Param> {
        self.layers.iter().flat_map(|layer| [&layer.a, &layer.b])
    }

    /// How many of the layer's they add to.
    pub fn outputs(&self) -> usize {
        self.layers.iter().map(|layer| layer.outputs.len()).sum()
    }

    pub fn next_token_keys(&self, x: &Tensor) -> Result<Option<Tensor>> {
        self.layers[0].next_token_keys(x)
    }

    /// Stores the adapters' outputs in their layers' columns of `y`, and returns the small products with `A`.
    pub fn forward(&self, x: &Tensor, y: &Target, keys: &DropoutKeys) -> Result<Vec<Tensor>> {
        let apply = |stack: Stack| {
            let all = self.inner(&stack, &dropped(x.clone(), &stack.dropout)?)?;
            for (layer, inner) in stack.split(&all)? {
                let target = Target { tensor: columns(layer, &y.tensor)?, ..*y };
                kernels::matmul_into(&inner, &layer.b.weight()?.t()?, &target)?;
            }
            Ok(all)
        };
        self.stacks(keys)?.into_iter().map(apply).collect()
    }

    /// Given the input `x`, writes the adapters' gradients. If `input_grad`, returns their part of the input's. `kept` is
    /// what the forward returned, which spares a pass over `x`, or nothing.
    pub fn backward(
        &self,
        x: Option<&Tensor>,
        kept: &[Tensor],
        dy: &Tensor,
        input_grad: bool,
        keys: &DropoutKeys,
    ) -> Result<Option<Tensor>> {
        let (mut dx, mut kept) = (None, kept.iter().cloned());
        for stack in self.stacks(keys)? {
            let d_inner = self.scaled(&stack, dy, |out| {
                stack.split(out)?.into_iter().try_for_each(|(layer, tensor)| {
                    kernels::matmul_into(
                        &columns(layer, dy)?,
                        &layer.b.weight()?,
                        &Target { tensor, accumulate: false },
                    )
                })
            })?;
            if let Some(x) = x.map(|x| dropped(x.clone(), &stack.dropout)).transpose()? {
                stack.a.gradient()?.map_or(Ok(()), |target| kernels::matmul_into(&d_inner.t()?, &x, &target))?;
                for (layer, inner) in stack.split(&kept.next().map_or_else(|| self.inner(&stack, &x), Ok)?)? {
                    let dy = columns(layer, dy)?.t()?;
                    layer.b.gradient()?.map_or(Ok(()), |target| kernels::matmul_into(&dy, &inner, &target))?;
                }
            }
            if input_grad {
                let through_a = |sum| kernels::matmul(&d_inner, &stack.a.weight()?, sum);
                dx = Some(match &stack.dropout {
                    Some(mask) => kernels::dropout(&through_a(None)?, mask, dx.as_ref())?,
                    None => through_a(dx.as_ref())?,
                });
            }
        }
        Ok(dx)
    }

    fn stacks(&self, keys: &DropoutKeys) -> Result<Vec<Stack<'_>>> {
        let mask = |layer: &Adapter| keys.numbered(layer.site, layer.dropout);
        let all_a: Vec<Param> = self.layers.iter().map(|layer| layer.a.clone()).collect();
        // Under dropout each adapter has a mask, and so an input, of its own.
        let stacked = if mask(&self.layers[0])?.is_some() { all_a } else { Param::stacked(&all_a)? };
        let mut rest = &self.layers[..];
        let stack = |a: Param| {
            let layers;
            (layers, rest) = rest.split_at(a.dims()[0] / rest[0].a.dims()[0]);
            Ok(Stack { a, layers, dropout: mask(&layers[0])? })
        };
        stacked.into_iter().map(stack).collect()
    }

    /// `scale · x·Aᵀ`.
    fn inner(&self, stack: &Stack, x: &Tensor) -> Result<Tensor> {
        let product = |out: &Tensor| {
            kernels::matmul_into(x, &stack.a.weight()?.t()?, &Target { tensor: out.clone(), accumulate: false })
        };
        self.scaled(stack, x, product)
    }

    /// What `write` leaves in an f32 matrix between `A` and `B`, times the scale, in the type of `like`.
    fn scaled(&self, stack: &Stack, like: &Tensor, write: impl FnOnce(&Tensor) -> Result<()>) -> Result<Tensor> {
        let product = kernels::empty((like.dim(0)?, stack.a.dims()[0]), DType::F32, like.device())?;
        write(&product).and_then(|()| self.scale.times_as(&product, like.dtype()))
    }
}
