//! The adapters' share of a linear layer's forward and backward.

use std::sync::{Arc, OnceLock};

use candle_core::{DType, Result, Tensor};
use candle_nn::Init;
use candle_zero_kernels::{self as kernels, Dropout, Target};

use super::MATRICES;
use crate::convert::converted;
use crate::loading::Home;
use crate::{Param, dropout, source};

#[derive(Clone, Debug)]
struct Adapter {
    /// `[rank, inputs]`.
    a: Param,
    /// `[outputs, rank]`.
    b: Param,
    /// Among the outputs of all the layers.
    first_output: usize,
    /// Of its dropout mask.
    place: u32,
}

impl Adapter {
    fn columns(&self, y: &Tensor) -> Result<Tensor> {
        y.narrow(1, self.first_output, self.b.dims()[0])
    }
}

/// The [LoRA](crate::Lora) adapters of linear layers that read the same input, for a [`Block`](crate::Block) that
/// computes those layers itself. Inputs are `[tokens, inputs]`, and the layers' outputs lie side by side.
///
/// `token_keys` has a u32 for each token, on which alone its dropout masks depend. `None` turns dropout off.
#[derive(Clone, Debug)]
pub struct Adapters {
    /// At least one.
    layers: Vec<Adapter>,
    scale: f32,
    scale_on_device: Arc<OnceLock<Tensor>>,
    dropout: f32,
}

/// Adapters that see the same input, so that their `A` matrices take one GEMM.
struct Stack<'a> {
    a: Param,
    layers: &'a [Adapter],
    dropout: Option<Dropout>,
}

impl Stack<'_> {
    fn dropped(&self, x: &Tensor) -> Result<Tensor> {
        self.dropout.as_ref().map_or_else(|| Ok(x.clone()), |mask| kernels::dropout(x, mask, None))
    }

    /// Each adapter with its columns of what lies between `A` and `B`.
    fn split(&self, inner: &Tensor) -> Result<Vec<(&Adapter, Tensor)>> {
        let rank = inner.dim(1)? / self.layers.len();
        (0..).step_by(rank).zip(self.layers).map(|(first, layer)| Ok((layer, inner.narrow(1, first, rank)?))).collect()
    }
}

impl Adapters {
    /// While loading: declares adapters for those of `weights` that the engine's settings name, or returns `None` if
    /// they name none. The weights are `[outputs, inputs]`, or `[inputs, outputs]` if `transposed`.
    pub fn of(weights: &[Param], transposed: bool) -> Option<Self> {
        let runtime = &weights.first()?.runtime;
        let (lora, registry) = (runtime.config.lora.as_ref()?, &mut *runtime.registry.lock());
        let (mut chosen, mut end) = (Vec::new(), 0);
        for weight in weights {
            let &[rows, columns] = weight.dims() else { return None };
            let (inputs, outputs) = if transposed { (rows, columns) } else { (columns, rows) };
            let declared = &registry.params[weight.ids.start];
            // A head's loss is fused with its product, and PEFT would adapt only one use of a tied weight.
            let is_free = !declared.is_in_adapter && declared.home != Home::Root;
            let layer = declared.name.strip_suffix(".weight").filter(|layer| is_free && !layer.ends_with("lm_head"));
            if let Some(layer) = layer.map(str::to_owned) {
                if lora.targets(&layer, &registry.weights) {
                    chosen.push((layer.clone(), weight.ids.start, inputs, end..end + outputs));
                }
                registry.linear_layers.insert(layer, transposed);
            }
            end += outputs;
        }
        let mut declare = |name: String, shape: (usize, usize), init, beside| {
            let id = registry.declare_beside(beside, name, shape.into(), init, &runtime.config);
            Param::new(runtime, id, &registry.params[id])
        };
        // Every A before any B, so that they lie side by side. They start as PEFT's do, and B at zero.
        let all_a = chosen.iter().map(|(layer, weight, inputs, _)| {
            let bound = (*inputs as f64).sqrt().recip();
            let init = Init::Uniform { lo: -bound, up: bound };
            declare(format!("{layer}{}", MATRICES[0]), (lora.rank, *inputs), init, *weight)
        });
        let layers =
            all_a.collect::<Vec<_>>().into_iter().zip(chosen).map(|(a, (layer, weight, _, outputs))| Adapter {
                a,
                b: declare(format!("{layer}{}", MATRICES[1]), (outputs.len(), lora.rank), Init::Const(0.0), weight),
                first_output: outputs.start,
                place: source::key_of(0, &layer) as u32,
            });
        let (scale, dropout) = (lora.scale() as f32, lora.dropout as f32);
        let adapters = Self { layers: layers.collect(), scale, scale_on_device: Arc::default(), dropout };
        (!adapters.layers.is_empty()).then_some(adapters)
    }

    /// What the block must list among its own parameters.
    pub fn params(&self) -> impl Iterator<Item = &Param> {
        self.layers.iter().flat_map(|layer| [&layer.a, &layer.b])
    }

    /// Whether they have dropout, and so any use for `token_keys`.
    pub fn have_dropout(&self) -> bool {
        self.dropout > 0.0
    }

    /// The `token_keys` of `xs` for a layer of ordinary code, which has none of its own: see
    /// [`with_sample_keys`](crate::with_sample_keys). `None` in evaluation.
    pub fn next_token_keys(&self, xs: &Tensor) -> Result<Option<Tensor>> {
        if !self.have_dropout() || self.layers[0].a.runtime.is_evaluating() || dropout::has_no_samples() {
            return Ok(None);
        }
        Ok(dropout::next_dropout(xs, self.dropout)?.map(|mask| mask.token_keys))
    }

    /// Stores the adapters' outputs in their layers' columns of `y`, and returns the small products with `A`.
    pub fn forward(&self, x: &Tensor, y: &Target, token_keys: Option<&Tensor>) -> Result<Vec<Tensor>> {
        let apply = |stack: Stack| {
            let all = self.inner(&stack, &stack.dropped(x)?)?;
            for (layer, inner) in stack.split(&all)? {
                let target = Target { tensor: layer.columns(&y.tensor)?, ..*y };
                kernels::matmul_into(&inner, &layer.b.weight()?.t()?, &target)?;
            }
            Ok(all)
        };
        self.stacks(token_keys)?.into_iter().map(apply).collect()
    }

    /// Given the input `x`, writes the adapters' gradients. If `input_grad`, returns their part of the input's. `kept` is
    /// what the forward returned, which spares a pass over `x`, or nothing.
    pub fn backward(
        &self,
        x: Option<&Tensor>,
        kept: &[Tensor],
        dy: &Tensor,
        input_grad: bool,
        token_keys: Option<&Tensor>,
    ) -> Result<Option<Tensor>> {
        let (mut dx, mut kept) = (None, kept.iter().cloned());
        for stack in self.stacks(token_keys)? {
            let d_inner = self.scaled(&stack, dy, |out| {
                stack.split(out)?.into_iter().try_for_each(|(layer, tensor)| {
                    kernels::matmul_into(&layer.columns(dy)?, &layer.b.weight()?, &Target { tensor, accumulate: false })
                })
            })?;
            if let Some(x) = x.map(|x| stack.dropped(x)).transpose()? {
                stack.a.gradient()?.map_or(Ok(()), |target| kernels::matmul_into(&d_inner.t()?, &x, &target))?;
                for (layer, inner) in stack.split(&kept.next().map_or_else(|| self.inner(&stack, &x), Ok)?)? {
                    let dy = layer.columns(dy)?.t()?;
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

    fn stacks(&self, token_keys: Option<&Tensor>) -> Result<Vec<Stack<'_>>> {
        let token_keys = token_keys.filter(|_| self.have_dropout());
        let all_a: Vec<Param> = self.layers.iter().map(|layer| layer.a.clone()).collect();
        // Under dropout each adapter has a mask, and so an input, of its own.
        let stacked = if token_keys.is_some() { all_a } else { Param::stacked(&all_a)? };
        let mut rest = &self.layers[..];
        let stack = |a: Param| {
            let layers;
            (layers, rest) = rest.split_at(a.ids.len());
            let mask = |keys: &Tensor| Dropout { rate: self.dropout, token_keys: keys.clone(), place: layers[0].place };
            Stack { a, layers, dropout: token_keys.map(mask) }
        };
        Ok(stacked.into_iter().map(stack).collect())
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
        let (shape, device) = ((like.dim(0)?, stack.a.dims()[0]), like.device());
        let product = kernels::empty(shape, DType::F32, device)?;
        write(&product)?;
        let scale = self.scale_on_device.get().cloned().map_or_else(|| Tensor::new(&[self.scale], device), Ok)?;
        converted(&product, Some(self.scale_on_device.get_or_init(|| scale)), like.dtype())
    }
}
