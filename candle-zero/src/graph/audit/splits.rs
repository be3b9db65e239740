//! Finds a cut in the graph behind a fused projection, whose weight still gets a gradient through its other parts.
//!
//! Zeros in a gradient prove nothing: an embedding, a dead ReLU and a gate that starts at zero all give them. So the
//! graph comes first. Where an op has cut q and k off, the graph holds the fused output and a view of v, but none of
//! q and k. A matrix is then blamed if its gradient is zero in just the features that no view has.

use std::collections::HashMap;

use candle_core::{Device, Layout, Result, Storage, Tensor};

use crate::graph::Runtime;
use crate::offload::Content;
use crate::parameters::Declared;

/// For each feature of a layer's output, whether a view that the loss depends on has it.
#[derive(PartialEq)]
pub(super) struct Split(Vec<bool>);

impl Split {
    /// `None` unless the parts could be q, k and v. Less is left out to drop padding, and less is kept to pick a logit.
    fn new(is_used: Vec<bool>) -> Option<Self> {
        let (used, all) = (is_used.iter().filter(|used| **used).count(), is_used.len());
        (used >= 2 && used * 128 >= all && (all - used) * 8 >= all).then_some(Self(is_used))
    }

    /// Whether the features could be those along `axis` of a matrix.
    fn fits(&self, param: &Declared, axis: usize) -> bool {
        let &[rows, columns] = param.shape.dims() else { return false };
        let (features, inputs) = if axis == 0 { (rows, columns) } else { (columns, rows) };
        // The first features alone are mostly taken on purpose, unless they are as many as a q would have.
        let leading = self.0.iter().take_while(|used| **used).count();
        let is_a_truncation = !self.0[leading..].contains(&true) && leading != inputs;
        param.needs_gradient() && features == self.0.len() && !is_a_truncation
    }

    fn explains(&self, has_gradient: &[bool]) -> bool {
        has_gradient.contains(&true) && self.0.iter().zip(has_gradient).all(|(used, has)| *used || !has)
    }
}

/// `nodes` are a graph's, each before those that it was computed from.
pub(super) fn in_graph(nodes: &[&Tensor], is_weight: impl Fn(&Tensor) -> bool) -> Vec<Split> {
    let mut by_storage = HashMap::<*const Storage, Vec<usize>>::new();
    for (at, node) in nodes.iter().enumerate() {
        by_storage.entry(std::ptr::from_ref(&*node.storage_and_layout().0)).or_default().push(at);
    }
    let split = |sharers: Vec<usize>| {
        let (&at, views) = sharers.split_last()?;
        let (whole, len) = (nodes[at], nodes[at].elem_count());
        let parts = views.iter().map(|&view| nodes[view].layout());
        let parts: Vec<&Layout> = parts.filter(|view| (1..len).contains(&view.shape().elem_count())).collect();
        if parts.is_empty() || whole.rank() < 2 || whole.layout().contiguous_offsets() != Some((0, len)) {
            return None;
        }
        if is_weight(whole) {
            // The start alone is how a table of positions is read.
            return by_thirds(&parts, len, whole.dims()[0]).filter(|split| split.0.last() == Some(&true));
        }
        // Some models copy the output to `[3, batch, heads, ..]` first. The tensors that led there are as large.
        let before_copy = nodes[at..].iter().take_while(|node| node.elem_count() == len).last()?.dims().last()?;
        by_features(&parts, *whole.dims().last()?)
            .or_else(|| by_thirds(&parts, len, *before_copy).filter(|_| whole.dims()[0] == 3 && whole.rank() > 3))
    };
    by_storage.into_values().filter_map(split).collect()
}

/// Of views into a contiguous tensor whose last axis has `width` features.
fn by_features(parts: &[&Layout], width: usize) -> Option<Split> {
    let mut is_used = vec![false; width];
    for part in parts {
        let mut features = vec![part.start_offset() % width];
        for (&len, &stride) in part.dims().iter().zip(part.stride()).filter(|(_, stride)| !stride.is_multiple_of(width))
        {
            let along = |first: usize| (0..len.min(width)).map(move |at| (first + at * stride) % width);
            features = features.into_iter().flat_map(along).collect();
            features.sort_unstable();
            features.dedup();
        }
        features.into_iter().for_each(|feature| is_used[feature] = true);
    }
    Split::new(is_used)
}

/// Of views into `len` elements, each third of which stands for a third of `width` features.
fn by_thirds(parts: &[&Layout], len: usize, width: usize) -> Option<Split> {
    if !(width.is_multiple_of(3) && len.is_multiple_of(3)) {
        return None;
    }
    let (third, mut is_used) = (len / 3, [false; 3]);
    for part in parts {
        let reach: usize = part.dims().iter().zip(part.stride()).map(|(len, stride)| (len - 1) * stride).sum();
        let (first, last) = (part.start_offset(), part.start_offset() + reach);
        is_used.get_mut(first / third..=last / third)?.fill(true);
    }
    Split::new((0..width).map(|feature| is_used[feature * 3 / width]).collect())
}

/// For each tensor, whether one of any rank's `splits` has left part of it without a gradient. Every rank must call it.
pub(super) fn cut_tensors(runtime: &Runtime, params: &[Declared], splits: &[Split]) -> Result<Vec<bool>> {
    let on_any_rank = |holds: &dyn Fn(usize, &Split, usize) -> bool| -> Result<Vec<bool>> {
        let own =
            |id| splits.iter().any(|split| (0..2).any(|axis| split.fits(&params[id], axis) && holds(id, split, axis)));
        let own: Vec<f64> = (0..params.len()).map(|id| own(id).into()).collect();
        Ok(runtime.group.sum(&own)?.into_iter().map(|ranks| ranks > 0.0).collect())
    };
    let is_suspect = on_any_rank(&|_, _, _| true)?;
    if !is_suspect.contains(&true) {
        return Ok(is_suspect);
    }
    // For each row and each column.
    let mut has_gradient = HashMap::<usize, [Vec<bool>; 2]>::new();
    runtime.shards()?.stream(
        Content::Gradients,
        |id| is_suspect[id],
        |piece, values| {
            let (rows, columns) = params[piece.param].shape.dims2()?;
            let [in_row, in_column] =
                has_gradient.entry(piece.param).or_insert_with(|| [vec![false; rows], vec![false; columns]]);
            let values = values.force_contiguous()?.to_device(&Device::Cpu)?.to_vec1::<f32>()?;
            for (at, _) in (piece.in_tensor..).zip(values).filter(|(_, value)| *value != 0.0) {
                (in_row[at / columns], in_column[at % columns]) = (true, true);
            }
            Ok(())
        },
    )?;
    on_any_rank(&|id, split, axis| has_gradient.get(&id).is_some_and(|axes| split.explains(&axes[axis])))
}
