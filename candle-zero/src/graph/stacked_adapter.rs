//! Declares adapters for tensors that stack one matrix for each expert, as PEFT's `target_parameters` does.

use candle_nn::Init;

use super::Param;
use crate::lora::{MATRICES, selects};
use crate::parameters::AdaptedStack;

/// Adds `scale · B·A` to each expert's matrix.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StackedAdapter {
    /// `[experts * rank, inputs]`.
    pub a: Param,
    /// `[outputs, rank * experts]`: the experts take turns.
    pub b: Param,
    /// The factor of the product.
    pub scale: f32,
}

impl StackedAdapter {
    /// While loading: one for each of a module's `stacks` that the engine's settings name, by its own name or by one of
    /// those that come with it. They are `[experts, outputs, inputs]`, or `[experts, inputs, outputs]` if `transposed`.
    pub fn declare<const N: usize>(stacks: [(&Param, &[&str]); N], transposed: bool) -> [Option<Self>; N] {
        let runtime = &stacks[0].0.runtime;
        let Some(lora) = &runtime.config.lora else { return [const { None }; N] };
        let registry = &mut *runtime.registry.lock();
        let described = stacks.map(|(stack, other_names)| {
            let declared = &registry.params[stack.ids.start];
            let ((module, own), (experts, rows, columns)) =
                (declared.name.rsplit_once('.')?, declared.shape.dims3().ok()?);
            let names = [own].into_iter().chain(other_names.iter().copied()).map(|name| format!("{module}.{name}"));
            let shape = if transposed { [experts, rows, columns] } else { [experts, columns, rows] };
            (!declared.is_in_adapter).then(|| (stack.ids.start, module.to_owned(), Vec::from_iter(names), shape))
        });
        let is_chosen = |(_, module, names, [_, inputs, outputs]): &(usize, String, Vec<String>, [usize; 3])| {
            if !lora.target_modules.is_empty() {
                let mut targets = lora.target_modules.iter().chain(&lora.target_parameters);
                return targets.any(|target| names.iter().any(|name| selects(target, name)));
            }
            // PEFT's names say only how many of a module's tensors have an adapter, so their shapes say which.
            (0..N).map(|depth| wrapped(module, depth)).any(|layer| {
                let [a, b] = MATRICES.map(|end| registry.weights.adapter_dims(&format!("{layer}{end}")));
                matches!((a, b), (Some([_, columns]), Some([rows, _])) if (columns, rows) == (inputs, outputs))
            })
        };
        let chosen = described.each_ref().map(|own| own.clone().filter(is_chosen));
        registry
            .linear_layers
            .extend(described.into_iter().flatten().map(|(_, _, names, _)| (names[0].clone(), false)));
        let mut outer = chosen.iter().flatten().count();
        chosen.map(|own| {
            let (id, module, names, [experts, inputs, outputs]) = own?;
            outer -= 1;
            let (layer, bound) = (wrapped(&module, outer), (inputs as f64).sqrt().recip());
            let mut declare = |end: &str, shape: (usize, usize), init| {
                let own = registry.declare_beside(id, format!("{layer}{end}"), shape.into(), init, &runtime.config);
                Param::new(runtime, own, &registry.params[own])
            };
            let a = declare(MATRICES[0], (experts * lora.rank, inputs), Init::Uniform { lo: -bound, up: bound });
            let b = declare(MATRICES[1], (outputs, lora.rank * experts), Init::Const(0.0));
            registry.adapted_stacks.push(AdaptedStack { names, layer, transposed });
            Some(Self { a, b, scale: lora.scale() as f32 })
        })
    }
}

/// PEFT wraps a module once for each of its tensors that it adapts, the first one innermost.
fn wrapped(module: &str, depth: usize) -> String {
    module.to_owned() + &".base_layer".repeat(depth)
}
