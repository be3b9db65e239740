//! Declares the adapters that the settings ask for, beside the weights that they adapt.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use candle_nn::Init;

use super::{Param, dropout};
use crate::lora::{MAGNITUDES, MATRICES};
use crate::parameters::Home;
use crate::weights::key_of;

/// One layer's [LoRA](crate::Lora) adapter, which adds `scale · B·A·dropout(x)` to its output.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Adapter {
    /// `[rank, inputs]`.
    pub a: Param,
    /// `[outputs, rank]`.
    pub b: Param,
    /// Under [DoRA](crate::Lora::use_dora), `[outputs]` in f32: the lengths of the adapted weight's rows.
    pub magnitudes: Option<Param>,
    /// Its layer's, among those of all the layers that it was declared with.
    pub outputs: Range<usize>,
    /// The factor of its product.
    pub scale: f32,
    /// The share of its input that is dropped in training.
    pub dropout: f32,
    /// Tells its dropout masks from all others.
    pub site: u32,
}

impl Adapter {
    /// While loading: adapters for those of `weights` that the engine's settings name. The weights read the same input,
    /// and are `[outputs, inputs]`, or `[inputs, outputs]` if `transposed`.
    pub fn declare(weights: &[Param], transposed: bool) -> Vec<Self> {
        let Some((runtime, lora)) =
            weights.first().and_then(|one| Some((&one.runtime, one.runtime.config.lora.as_ref()?)))
        else {
            return Vec::new();
        };
        let (registry, mut chosen, mut end) = (&mut *runtime.registry.lock(), Vec::new(), 0);
        for weight in weights {
            let &[rows, columns] = weight.dims() else { return Vec::new() };
            let (inputs, outputs) = if transposed { (rows, columns) } else { (columns, rows) };
            let declared = &registry.params[weight.ids.start];
            // A head's loss is fused with its product, and PEFT would adapt only one use of a tied weight.
            let is_free = !declared.is_in_adapter && !declared.role.gives_logits && declared.home != Home::Root;
            if let Some(layer) = declared.name.strip_suffix(".weight").filter(|_| is_free).map(str::to_owned) {
                if lora.targets(&layer, declared.role.is_adapted_by_name, &registry.weights) {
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
        let adapters =
            all_a.collect::<Vec<_>>().into_iter().zip(chosen.clone()).map(|(a, (layer, weight, _, outputs))| Self {
                a,
                b: declare(format!("{layer}{}", MATRICES[1]), (outputs.len(), lora.rank), Init::Const(0.0), weight),
                magnitudes: None,
                outputs,
                scale: lora.scale() as f32,
                dropout: lora.dropout as f32,
                site: key_of(0, &layer) as u32,
            });
        let mut adapters: Vec<Self> = adapters.collect();
        for (adapter, (layer, weight, _, outputs)) in adapters.iter_mut().zip(chosen).filter(|_| lora.use_dora) {
            let (name, shape) = (format!("{layer}{MAGNITUDES}"), outputs.len().into());
            let id = registry.declare_beside(weight, name, shape, Init::Const(1.0), &runtime.config);
            let own = &mut registry.params[id];
            // In bf16, a length near 1 would move in steps of 0.004.
            (own.format.dtype, own.starts_as_lengths) = (Some(DType::F32), Some((weight, usize::from(!transposed))));
            adapter.magnitudes = Some(Param::new(runtime, id, own));
        }
        adapters
    }

    /// A u32 key for each row of `xs`, for a layer of ordinary code, which has none of its own: see
    /// [`with_sample_keys`](crate::with_sample_keys). `None` if nothing is dropped, as in evaluation.
    pub fn next_token_keys(&self, xs: &Tensor) -> Result<Option<Tensor>> {
        let runtime = &self.a.runtime;
        if self.dropout == 0.0 || runtime.is_evaluating() || dropout::has_no_samples() {
            return Ok(None);
        }
        Ok(runtime.masks.during(|| dropout::next_dropout(xs, self.dropout))?.map(|mask| mask.token_keys))
    }
}
