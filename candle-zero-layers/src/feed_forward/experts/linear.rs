//! A linear layer for each expert, all of which run as one grouped product.

use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};
use candle_zero::{Param, StackedAdapter};
use candle_zero_kernels::{Dispatch, Target, fp8};

use super::ExpertShare;
use super::adapters::ExpertAdapter;
use crate::linear::{Matrices, written};
use crate::{Form, Part, empty_like, filled_like};

/// `y = x·wᵀ + b` with each row's own expert's `w` and `b`, and with adapters where [LoRA](candle_zero::Lora) names it.
pub struct ExpertLinear {
    matrices: Matrices,
    /// Whether they are `[inputs, outputs]`.
    transposed: bool,
    /// That of its products.
    form: Form,
    biases: Option<Param>,
    adapters: Vec<ExpertAdapter>,
}

impl ExpertLinear {
    /// Loads experts that are modules of their own, `vb.0` and so on, each with the linear layers `parts`.
    pub fn load_apart(vb: &VarBuilder, share: &ExpertShare, inputs: usize, parts: &[Part]) -> Result<Self> {
        let load = |(expert, part): (usize, &Part)| {
            let (vb, init) = (vb.pp(expert).pp(part.name), Init::Randn { mean: 0.0, stdev: part.std });
            share.place(Param::load(&vb, (part.outputs, inputs), "weight", init)?.quantizable(), expert..expert + 1)
        };
        let all = (0..share.experts()).flat_map(|expert| parts.iter().map(move |part| (expert, part)));
        let (all, mut adapters, mut outputs) = (all.map(load).collect::<Result<Vec<_>>>()?, Vec::new(), 0);
        for (index, part) in parts.iter().enumerate() {
            let of_each: Vec<Param> = all[index..].iter().step_by(parts.len()).cloned().collect();
            adapters.extend(ExpertAdapter::of_each(&of_each, share, outputs..outputs + part.outputs)?);
            outputs += part.outputs;
        }
        let own = all[share.own().start * parts.len()..share.own().end * parts.len()].to_vec();
        let form = Form::Fp8.only_if(all.iter().all(Param::is_multiplied_in_fp8));
        let matrices = Matrices { parts: own, shape: (share.own().len(), outputs, inputs) };
        Ok(Self { matrices, transposed: false, form, biases: None, adapters })
    }

    /// Loads the two layers of experts that are stacked as `gate_up_proj` and `down_proj`. gpt-oss has them `transposed`,
    /// and with biases.
    pub fn load_stacked(
        vb: &VarBuilder,
        share: &ExpertShare,
        [width, inner]: [usize; 2],
        stdev: f64,
        transposed: bool,
        has_biases: bool,
    ) -> Result<[Self; 2]> {
        let (experts, init) = (share.experts(), Init::Randn { mean: 0.0, stdev });
        let load = |name: &str, inputs: usize, outputs: usize| {
            let (rows, columns) = if transposed { (inputs, outputs) } else { (outputs, inputs) };
            let stack =
                share.place(Param::load(vb, (experts, rows, columns), name, init)?.quantizable(), 0..experts)?;
            let biases =
                has_biases.then(|| Param::load(vb, (experts, outputs), &format!("{name}_bias"), Init::Const(0.0)));
            let biases = biases.map(|biases| share.place(biases?.without_decay(), 0..experts)).transpose()?;
            let form = Form::Fp8.only_if(stack.is_multiplied_in_fp8());
            let matrices = Matrices { parts: vec![stack], shape: (share.own().len(), rows, columns) };
            Result::Ok(Self { matrices, transposed, form, biases, adapters: Vec::new() })
        };
        let mut both = [load("gate_up_proj", width, 2 * inner)?, load("down_proj", inner, width)?];
        let stacks = [(&both[0].matrices.parts[0], &["gate_proj", "up_proj"][..]), (&both[1].matrices.parts[0], &[])];
        for (adapter, layer) in StackedAdapter::declare(stacks, transposed).into_iter().zip(&mut both) {
            layer.adapters.extend(adapter.map(|adapter| ExpertAdapter::of_stack(adapter, share)));
        }
        Ok(both)
    }

    pub(super) fn params(&self) -> impl Iterator<Item = &Param> {
        self.matrices.parts.iter().chain(&self.biases).chain(self.adapters.iter().flat_map(ExpertAdapter::params))
    }

    pub(super) fn outputs(&self) -> usize {
        if self.transposed { self.matrices.shape.2 } else { self.matrices.shape.1 }
    }

    fn form(&self) -> Form {
        self.form.only_if(!self.params().take(1).any(Param::skips_fp8))
    }

    /// As [`Linear::input_form`](crate::Linear::input_form).
    pub(super) fn input_form(&self) -> Form {
        self.form().only_if(self.adapters.is_empty())
    }

    pub(super) fn gradient_form(&self) -> Form {
        self.input_form().only_if(self.biases.is_none())
    }

    /// Each row times its expert's matrix as it is stored, or `transposed`.
    fn multiply(&self, x: &Tensor, transposed: bool, biases: Option<&Tensor>, order: &Dispatch) -> Result<Tensor> {
        let outputs = if transposed { self.matrices.shape.1 } else { self.matrices.shape.2 };
        let y = Target { tensor: empty_like(x, order.rows(), outputs)?, accumulate: false };
        match self.form() {
            Form::Fp8 => self.matrices.in_fp8()?.multiply(x, transposed, Some(order), biases, &y)?,
            Form::Plain if transposed => order.multiply(x, &self.matrices.values()?.transpose(1, 2)?, biases, &y)?,
            Form::Plain => order.multiply(x, &self.matrices.values()?, biases, &y)?,
        }
        Ok(y.tensor)
    }

    pub(super) fn forward(&self, x: &Tensor, order: &Dispatch) -> Result<Tensor> {
        let y =
            self.multiply(x, !self.transposed, self.biases.as_ref().map(Param::weight).transpose()?.as_ref(), order)?;
        let mut running =
            self.adapters.iter().filter(|_| !self.matrices.parts.iter().take(1).any(Param::skips_adapters));
        running.try_for_each(|adapter| adapter.forward(x, &y, order)).map(|()| y)
    }

    pub(super) fn input_gradient(&self, dy: &Tensor, order: &Dispatch) -> Result<Tensor> {
        let dx = self.multiply(dy, self.transposed, None, order)?;
        self.adapters.iter().try_for_each(|adapter| adapter.input_gradient(dy, &dx, order)).map(|()| dx)
    }

    /// From an input that has a row for each token.
    pub(super) fn write_gradients_from_tokens(&self, x: &Tensor, dy: &Tensor, order: &Dispatch) -> Result<()> {
        if self.gradient_form() == Form::Fp8 && !self.transposed {
            return self.matrices.write_gradient(x, |target| fp8::sum_products(dy, x, Some(order), true, target));
        }
        match self.params().any(Param::is_trainable) {
            true => self.write_gradients(&self.input_form().spread(order, x)?, dy, order),
            false => Ok(()),
        }
    }

    pub(super) fn write_gradients(&self, x: &Tensor, dy: &Tensor, order: &Dispatch) -> Result<()> {
        let (rows, columns) = if self.transposed { (x, dy) } else { (dy, x) };
        self.matrices.write_gradient(x, |target| match self.form {
            Form::Fp8 => fp8::sum_products(rows, columns, Some(order), false, target),
            Form::Plain => order.sum_products(rows, columns, target),
        })?;
        if let Some(target) = self.biases.as_ref().map_or(Ok(None), Param::gradient)? {
            // A product with ones sums the rows, and tensor cores take no fewer than eight columns.
            let (ones, shape) = (filled_like(dy, order.rows(), 8, 1.0)?, (self.matrices.shape.0, 8, self.outputs()));
            target.store(&written(shape, dy, |sums| order.sum_products(&ones, dy, sums))?.narrow(1, 0, 1)?)?;
        }
        self.adapters.iter().try_for_each(|adapter| adapter.write_gradients(x, dy, order))
    }
}
