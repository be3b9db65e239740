//! A mixture of experts whose router gets a gradient.

use candle::{DType, Module, Result, Tensor, D};

/// Sends each token of `xs` to the `chosen` experts that `router` rates highest, and adds their outputs up by those
/// ratings. Only the choice goes through the host; upstream also takes the ratings there, out of the graph.
pub(crate) fn mix_experts(
    xs: &Tensor,
    router: &impl Module,
    experts: &[impl Module],
    chosen: usize,
    normalise: bool,
) -> Result<Tensor> {
    let tokens = xs.reshape(((), xs.dim(D::Minus1)?))?;
    let ratings = candle_nn::ops::softmax_last_dim(&router.forward(&tokens)?)?.to_dtype(DType::F32)?;
    let choices = ratings.detach().arg_sort_last_dim(false)?.narrow(1, 0, chosen)?.contiguous()?;
    let mut weights = ratings.gather(&choices, 1)?;
    if normalise {
        weights = weights.broadcast_div(&weights.sum_keepdim(1)?)?;
    }
    let weights = weights.to_dtype(xs.dtype())?.reshape(((), 1))?;

    let mut slots = vec![Vec::new(); experts.len()];
    (0u32..).zip(choices.flatten_all()?.to_vec1::<u32>()?).for_each(|(slot, expert)| slots[expert as usize].push(slot));
    let mut mixed = tokens.zeros_like()?;
    for (expert, slots) in experts.iter().zip(slots).filter(|(_, slots)| !slots.is_empty()) {
        let rows = Tensor::from_iter(slots.iter().map(|slot| slot / chosen as u32), xs.device())?;
        let weights = weights.index_select(&Tensor::new(slots, xs.device())?, 0)?;
        mixed =
            mixed.index_add(&rows, &expert.forward(&tokens.index_select(&rows, 0)?)?.broadcast_mul(&weights)?, 0)?;
    }
    mixed.reshape(xs.shape())
}
