//! What an encoder has before each of its heads.

use candle_core::{DType, Result, Tensor};
use candle_zero::Param;
use candle_zero_kernels::{self as kernels, Activation, Lookup, Target};

use crate::embedding::pick_rows;
use crate::tokens::dropped;
use crate::{DropoutKeys, Head, Linear, Norm, Site, Size};

/// `dropout(norm(activation(dense(dropout(x)))))`. The default has none of these steps.
#[derive(Clone, Debug, Default)]
pub struct Transform {
    /// The rate of the first step.
    pub input_dropout: f32,
    /// The second and the third.
    pub dense: Option<(Linear, Activation)>,
    /// The fourth.
    pub norm: Norm,
    /// The rate of the last.
    pub dropout: f32,
}

/// What a [`Transform`] reads of the hidden states.
#[derive(Clone, Copy, Debug)]
pub enum Pooling<'a> {
    /// These rows.
    Rows(&'a [u32]),
    /// The mean of each sample, which have these lengths.
    Means(&'a [usize]),
}

type Backward = Box<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;

impl Pooling<'_> {
    /// As a node of the graph.
    pub fn apply(self, hidden: &Tensor) -> Result<Tensor> {
        let (pooled, backward) = self.of(&hidden.detach())?;
        if hidden.track_op() { candle_zero::with_input_backward(pooled, hidden, backward) } else { Ok(pooled) }
    }

    fn of(self, x: &Tensor) -> Result<(Tensor, Backward)> {
        let lengths = match self {
            Self::Rows(rows) => {
                return pick_rows(x, &Lookup::new(rows, x.device())?).map(|(y, back)| (y, Box::new(back) as _));
            }
            Self::Means(lengths) => lengths,
        };
        let samples: Vec<u32> =
            (0..).zip(lengths).flat_map(|(sample, &len)| std::iter::repeat_n(sample, len)).collect();
        let (samples, dtype) = (Lookup::new(&samples, x.device())?, x.dtype());
        let shares = Tensor::from_iter(lengths.iter().map(|&len| (len as f32).recip()), x.device())?.unsqueeze(1)?;
        let divided = move |sums: &Tensor| sums.to_dtype(DType::F32)?.broadcast_mul(&shares)?.to_dtype(dtype);
        let sums =
            Target { tensor: kernels::empty((lengths.len(), x.dim(1)?), DType::F32, x.device())?, accumulate: false };
        kernels::embedding_backward(x, &samples, None, &sums)?;
        Ok((divided(&sums.tensor)?, Box::new(move |dy| kernels::embedding(&divided(dy)?, &samples))))
    }
}

impl Transform {
    /// What `head` is to read. Each pooled row has one of `keys`.
    pub fn apply(&self, hidden: &Tensor, pooling: Pooling, keys: DropoutKeys, head: &Head) -> Result<Tensor> {
        let Self { input_dropout, dense, norm, dropout } = self.clone();
        let (first, last) = (keys.at(Site::First, input_dropout)?, keys.at(Site::Last, dropout)?);
        let mut params: Vec<&Param> =
            self.dense.iter().flat_map(|own| own.0.params()).chain(self.norm.params()).collect();
        // A node finds its engine by a tensor.
        params.extend(params.is_empty().then_some(&head.weight));
        candle_zero::apply_fn(params, &[hidden], |inputs, _| {
            let (x, among_all_rows) = pooling.of(&inputs[0])?;
            let x = dropped(x, &first)?;
            let dense = dense
                .map(|(dense, activation)| Result::Ok((dense.forward(&x, &keys)?, dense, activation)))
                .transpose()?;
            let activated =
                dense.as_ref().map(|(projected, _, activation)| kernels::activate(projected, *activation, false));
            let (y, saved) = norm.forward(&activated.unwrap_or_else(|| kernels::converted(&x, None, x.dtype()))?)?;
            Ok((dropped(y, &last)?, move |dy| {
                let mut grad = norm.backward(saved, &dropped(dy, &last)?, None)?;
                if let Some((projected, dense, activation)) = dense {
                    grad = dense.backward(
                        &x,
                        &kernels::activate_backward(&projected, &grad, activation, false)?,
                        &keys,
                    )?;
                }
                Ok(vec![Some(among_all_rows(&dropped(grad, &first)?)?)])
            }))
        })
    }

    /// The bytes that it keeps of `size`'s tokens: the result of each step.
    pub fn cost(&self, size: &Size) -> u64 {
        size.workload.bytes(if self.dense.is_some() { 4 } else { 2 } * size.hidden())
    }
}
