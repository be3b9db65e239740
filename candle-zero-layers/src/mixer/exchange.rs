//! The all-to-alls around attention, when ranks share a batch.
//!
//! ```text
//!              outside attention            in attention
//!                   heads                       heads
//!            +------------------+        +--------+--------+
//!     tokens |      rank 0      | spread |        |        |
//!            +------------------+  --->  | rank 0 | rank 1 |
//!            |      rank 1      |  <---  |        |        |
//!            +------------------+ collect+--------+--------+
//! ```

use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use candle_zero_kernels::{self as kernels, Attention, Qkv, Target};

use crate::Tokens;

/// The query heads that `rank` attends with, and its key and value heads, each of which serves equally many of them.
/// Where the ranks cut the groups of query heads unevenly, a key and value head goes to two ranks, or to one twice.
fn deal(heads: usize, kv_heads: usize, rank: usize, ranks: usize) -> (Range<usize>, Vec<usize>) {
    let (own, group) = (heads * rank / ranks..heads * (rank + 1) / ranks, heads / kv_heads);
    let serves_evenly = |&size: &usize| {
        own.len().is_multiple_of(size) && own.clone().step_by(size).all(|first| first % group + size <= group)
    };
    let size = (1..=group).rev().find(serves_evenly).unwrap_or(1);
    (own.clone(), own.step_by(size).map(|head| head / group).collect())
}

/// How one matrix is divided: by tokens outside attention, and by heads inside.
struct Division {
    tokens: Tokens,
    /// For each rank.
    heads: Vec<Vec<usize>>,
    head_dim: usize,
}

impl Division {
    fn own_width(&self) -> usize {
        self.heads[self.tokens.split.sharers.rank()].len() * self.head_dim
    }

    /// The elements that pass between this rank and each: of its own tokens, and of its own heads.
    fn counts(&self) -> (Vec<usize>, Vec<usize>) {
        let counts = |(rank, heads): (usize, &Vec<usize>)| {
            (self.tokens.own().len() * heads.len() * self.head_dim, self.tokens.of_rank(rank).len() * self.own_width())
        };
        self.heads.iter().enumerate().map(counts).unzip()
    }

    /// Each head of each rank, with its `[rows, head_dim]` view of a buffer that has the ranks' parts in turn.
    fn parts(&self, buffer: &Tensor, rows: usize) -> Result<Vec<(usize, Tensor)>> {
        let (mut start, mut parts) = (0, Vec::new());
        for heads in &self.heads {
            let width = heads.len() * self.head_dim;
            let of_rank = buffer.narrow(0, start, rows * width)?.reshape((rows, width))?;
            for (index, &head) in heads.iter().enumerate() {
                parts.push((head, self.columns(&of_rank, index)?));
            }
            start += rows * width;
        }
        Ok(parts)
    }

    fn columns(&self, matrix: &Tensor, head: usize) -> Result<Tensor> {
        matrix.narrow(1, head * self.head_dim, self.head_dim)
    }

    /// From this rank's tokens to its heads.
    fn spread(&self, subject: &str, x: Tensor) -> Result<Tensor> {
        let ((of_own_tokens, of_own_heads), rows) = (self.counts(), self.tokens.own().len());
        let send = kernels::empty(of_own_tokens.iter().sum::<usize>(), x.dtype(), x.device())?;
        for (head, tensor) in self.parts(&send, rows)? {
            Target { tensor, accumulate: false }.store_rows(&self.columns(&x.narrow(0, 0, rows)?, head)?)?;
        }
        drop(x);
        let received = self.tokens.split.sharers.all_to_all(subject, &send, &of_own_tokens, &of_own_heads)?;
        received.reshape((self.tokens.total(), self.own_width()))
    }

    /// Back from its heads to its tokens, into `out`. The copies of a head add up, and a stand-in gets zeros.
    fn collect(&self, subject: &str, y: &Tensor, out: &Tensor) -> Result<()> {
        let (of_own_tokens, of_own_heads) = self.counts();
        let received =
            self.tokens.split.sharers.all_to_all(subject, &y.flatten_all()?, &of_own_heads, &of_own_tokens)?;
        if self.tokens.own().is_empty() {
            return Target { tensor: out.clone(), accumulate: false }.store_rows(&out.zeros_like()?);
        }
        let mut previous = None;
        self.parts(&received, out.dim(0)?)?.into_iter().try_for_each(|(head, part)| {
            Target { tensor: self.columns(out, head)?, accumulate: previous.replace(head) == Some(head) }
                .store_rows(&part)
        })
    }
}

pub(super) struct Exchange {
    queries: Division,
    keys: Division,
    values: Division,
    outputs: Division,
    heads: usize,
    own_heads: Range<usize>,
}

impl Exchange {
    /// `None` if this rank has all tokens.
    pub fn new(attention: &Attention, query_tokens: &Tokens, key_tokens: &Tokens) -> Option<Self> {
        let (&Attention { heads, kv_heads, head_dim, value_dim, .. }, sharers) =
            (attention, &query_tokens.split.sharers);
        (sharers.size() > 1).then(|| {
            let (queries, keys): (Vec<_>, Vec<_>) =
                (0..sharers.size()).map(|rank| deal(heads, kv_heads, rank, sharers.size())).unzip();
            let division = |tokens: &Tokens, heads: &[_], head_dim| Division {
                tokens: tokens.clone(),
                heads: heads.to_vec(),
                head_dim,
            };
            let (own_heads, queries) =
                (queries[sharers.rank()].clone(), Vec::from_iter(queries.into_iter().map(Vec::from_iter)));
            Self {
                own_heads,
                queries: division(query_tokens, &queries, head_dim),
                keys: division(key_tokens, &keys, head_dim),
                values: division(key_tokens, &keys, value_dim),
                outputs: division(query_tokens, &queries, value_dim),
                heads,
            }
        })
    }

    /// The attention of this rank's heads.
    pub fn narrow(&self, all: Attention) -> Result<Attention> {
        let (first_head, heads) = (self.own_heads.start, self.own_heads.len());
        let own =
            |of_all: &Option<Tensor>| of_all.as_ref().map(|of_all| of_all.narrow(0, first_head, heads)).transpose();
        let (bias, sinks) = (own(&all.bias)?, own(&all.sinks)?);
        Ok(Attention { heads, first_head, kv_heads: self.keys.own_width() / all.head_dim, bias, sinks, ..all })
    }

    /// The gradient of the bias or the sinks for all heads, with zeros for the other ranks'.
    pub fn among_all_heads(&self, d_bias: &Tensor) -> Result<Tensor> {
        let all = Tensor::zeros((self.heads, d_bias.dim(1)?), DType::F32, d_bias.device())?;
        let tensor = all.narrow(0, self.own_heads.start, self.own_heads.len())?;
        kernels::copy(d_bias, &tensor).map(|()| all)
    }

    pub fn spread_inputs(&self, Qkv { q, k, v }: Qkv) -> Result<Qkv> {
        let Self { queries, keys, values, .. } = self;
        Ok(Qkv { q: queries.spread("queries", q)?, k: keys.spread("keys", k)?, v: values.spread("values", v)? })
    }

    pub fn collect_output(&self, mixed: &Tensor) -> Result<Tensor> {
        let shape = (self.queries.tokens.own().len().max(1), self.heads * self.outputs.head_dim);
        let output = kernels::empty(shape, mixed.dtype(), mixed.device())?;
        self.outputs.collect("attention's output", mixed, &output).map(|()| output)
    }

    pub fn spread_output(&self, gradient: Tensor) -> Result<Tensor> {
        self.outputs.spread("the gradient of attention's output", gradient)
    }

    pub fn collect_inputs(&self, own: Qkv, grads: &Qkv) -> Result<()> {
        self.queries.collect("the gradient of the queries", &own.q, &grads.q)?;
        self.keys.collect("the gradient of the keys", &own.k, &grads.k)?;
        self.values.collect("the gradient of the values", &own.v, &grads.v)
    }
}

#[cfg(test)]
mod tests {
    use super::deal;

    #[test]
    fn every_query_head_meets_its_own_keys_on_exactly_one_rank() {
        for (kv_heads, group, ranks) in (0..6 * 8 * 12).map(|case| (case % 6 + 1, case / 6 % 8 + 1, case / 48 + 1)) {
            let served = (0..ranks).flat_map(|rank| {
                let (queries, keys) = deal(kv_heads * group, kv_heads, rank, ranks);
                assert!(queries.len().is_multiple_of(keys.len()));
                let size = queries.len() / keys.len().max(1);
                queries.enumerate().map(move |(index, head)| (head, keys[index / size]))
            });
            assert!(served.eq((0..kv_heads * group).map(|head| (head, head / group))), "{kv_heads} x {group}, {ranks}");
        }
        // No copies where none are needed.
        assert_eq!([deal(32, 8, 1, 4), deal(32, 8, 3, 16)], [(8..16, vec![2, 3]), (6..8, vec![1])]);
    }
}
