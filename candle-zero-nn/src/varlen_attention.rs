//! Attention over samples that lie one after another in `[tokens, heads, width]`, with gradients.

use candle_core::{Result, Tensor, bail};

use crate::attention::Unfused;
use crate::graph::any_tracked;

macro_rules! with_gradients {
    ($summary:literal, $name:ident) => {
        #[doc = $summary]
        #[allow(clippy::too_many_arguments, reason = "the signature is candle-nn's")]
        pub fn $name(
            q: &Tensor,
            k: &Tensor,
            v: &Tensor,
            alibi_slopes: Option<&Tensor>,
            seqlens_q: &Tensor,
            seqlens_k: &Tensor,
            max_q: usize,
            max_k: usize,
            scale: f32,
            causal: bool,
            left: Option<usize>,
            right: Option<usize>,
        ) -> Result<Tensor> {
            if any_tracked(&[q, k, v]) {
                return Reach { causal, left, right, alibi_slopes }.attend([q, k, v], [seqlens_q, seqlens_k], scale);
            }
            let upstream = candle_nn::attention::$name;
            upstream(q, k, v, alibi_slopes, seqlens_q, seqlens_k, max_q, max_k, scale, causal, left, right)
        }
    };
}

with_gradients!(
    "The CPU's form. A query sees `left` keys before its own, and `right` after it.",
    flash_attn_varlen_cpu
);
with_gradients!("The form for any device, in plain tensor ops.", flash_attn_varlen_unfused);

/// Which keys a query sees, and how much less for their distance.
struct Reach<'a> {
    causal: bool,
    left: Option<usize>,
    right: Option<usize>,
    alibi_slopes: Option<&'a Tensor>,
}

impl Reach<'_> {
    fn attend(&self, [q, k, v]: [&Tensor; 3], [seqlens_q, seqlens_k]: [&Tensor; 2], scale: f32) -> Result<Tensor> {
        let part = |all: &Tensor, start, len| all.narrow(0, start, len)?.transpose(0, 1)?.unsqueeze(0);
        let (mut outputs, mut first_query, mut first_key) = (Vec::new(), 0, 0);
        for (queries, keys) in seqlens_q.to_vec1::<u32>()?.into_iter().zip(seqlens_k.to_vec1::<u32>()?) {
            let (queries, keys) = (queries as usize, keys as usize);
            if queries > 0 {
                let mask = self.mask(queries, keys, q)?;
                let attention = Unfused { scale, first_query: None, mask: Some(&mask), softcap: None };
                let (k, v) = (part(k, first_key, keys)?, part(v, first_key, keys)?);
                outputs.push(attention.run(&part(q, first_query, queries)?, &k, &v)?.squeeze(0)?.transpose(0, 1)?);
            }
            (first_query, first_key) = (first_query + queries, first_key + keys);
        }
        Tensor::cat(&outputs, 0)
    }

    /// What to add to one sample's scores. Its last query sits at its last key.
    fn mask(&self, queries: usize, keys: usize, beside: &Tensor) -> Result<Tensor> {
        if keys == 0 || (self.causal && keys < queries) {
            bail!("a sample has {queries} queries and {keys} keys, which leaves a query with nothing to attend to");
        }
        let ahead = if self.causal { Some(0) } else { self.right.or(self.left.map(|_| 0)) };
        let places = (0..queries).flat_map(|query| (0..keys).map(move |key| (query + keys, key + queries)));
        let sees = |(query, key): (usize, usize)| {
            self.left.is_none_or(|left| query <= key + left) && ahead.is_none_or(|ahead| key <= query + ahead)
        };
        let matrix = |values: Vec<f32>| Tensor::from_vec(values, (queries, keys), beside.device());
        let mask = matrix(places.clone().map(|place| if sees(place) { 0.0 } else { f32::NEG_INFINITY }).collect())?;
        let Some(slopes) = self.alibi_slopes else { return Ok(mask) };
        let distances = matrix(places.map(|(query, key)| query.abs_diff(key) as f32).collect())?;
        mask.broadcast_sub(&slopes.reshape(((), 1, 1))?.broadcast_mul(&distances)?)
    }
}
