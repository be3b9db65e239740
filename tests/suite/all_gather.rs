//! A loss that spans the global batch, against plain candle on one rank.

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::{Linear, VarBuilder};
use candle_zero::{Engine, Group, Stage, Unit, Weights, ZeroConfig};

use crate::support::*;

const CPU: &Device = &Device::Cpu;

/// Two towers in units, and a gain in the root unit that is applied to gathered rows.
struct Towers {
    sides: [Unit<Linear>; 2],
    gain: Tensor,
}

impl Towers {
    fn load(vb: VarBuilder) -> Result<Self> {
        let side = |index| Unit::new(vb.pp("sides").pp(index), |vb| candle_nn::linear_no_bias(4, 3, vb));
        Ok(Self { sides: [side(0)?, side(1)?], gain: vb.get(3, "gain")? })
    }

    /// Each row of either side must find its partner among all rows of the other.
    fn loss_sum(&self, rows: &[usize], first: usize, gather: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let embed = |side: usize| {
            let values =
                rows.iter().flat_map(|row| (0..4).map(move |at| ((row * 4 + at + side * 50).pow(2) as f32).sin()));
            self.sides[side].forward(&Tensor::from_iter(values, CPU)?.reshape(((), 4))?)?.tanh()
        };
        let (left, right) = (embed(0)?, embed(1)?);
        let partners = Tensor::arange(first as u32, (first + rows.len()) as u32, CPU)?;
        let loss = |own: &Tensor, other: &Tensor| {
            let scores = own.matmul(&gather(other)?.broadcast_mul(&self.gain)?.t()?)?;
            candle_nn::loss::cross_entropy(&scores, &partners)? * rows.len() as f64
        };
        loss(&left, &right)? + loss(&right, &left)?
    }
}

fn start() -> Tensors {
    let values = |len: usize, phase: f32| Tensor::from_iter((0..len).map(|at| ((at * at) as f32 + phase).cos()), CPU);
    let side = |index| (format!("sides.{index}.weight"), values(12, index as f32).unwrap().reshape((3, 4)).unwrap());
    [side(0), side(1), ("gain".to_owned(), values(3, 2.0).unwrap())].into()
}

fn plain(rows: &[usize]) -> Result<(f64, Tensors)> {
    let as_var = |(name, tensor)| Ok((name, Var::from_tensor(&tensor)?.into_inner()));
    let vars: Tensors = start().into_iter().map(as_var).collect::<Result<_>>()?;
    let towers = Towers::load(VarBuilder::from_tensors(vars.clone(), DType::F32, CPU))?;
    let loss = (towers.loss_sum(rows, 0, |all| Ok(all.clone()))? / rows.len() as f64)?;
    let gradients = loss.backward()?;
    let named = vars.into_iter().map(|(name, var)| (name, gradients.get(&var).unwrap().clone()));
    Ok((loss.to_scalar::<f32>()?.into(), named.collect()))
}

fn sharded(config: &ZeroConfig, ranks: usize, rows: &[usize], rows_each: usize) -> Result<Vec<(f64, Tensors)>> {
    Group::threads(ranks, |group| {
        let mut zero = Engine::new(config.clone(), group)?;
        let towers = zero.load(&Weights::from_tensors(start()), Towers::load)?;
        for batch in zero.micro_batches(rows, rows_each) {
            let loss = towers.loss_sum(batch.rows(), batch.first(), |own| zero.all_gather(&batch, own))?;
            zero.backward(&loss, batch.count(batch.rows().len()))?;
        }
        let gradients = zero.gradients()?;
        Ok((zero.step()?.loss.unwrap(), gradients))
    })
}

#[test]
fn in_batch_negatives_have_the_loss_and_gradients_of_plain_candle_on_any_layout() -> Result<()> {
    // Two rows leave a rank of three with a filler, and the others divide unevenly.
    for count in [2, 5, 7] {
        let rows: Vec<usize> = (0..count).collect();
        let (loss, gradients) = plain(&rows)?;
        assert!(gradients.values().all(|gradient| norm(gradient) > 1e-3));
        for (ranks, stage) in (1..=4).flat_map(|ranks| Stage::ALL.map(|stage| (ranks, stage))) {
            let mut config = ZeroConfig::new(stage);
            (config.recompute, config.shard_group_size) = (count == 5, (ranks == 4).then_some(2));
            let what = format!("{count} rows on {ranks} ranks at {stage:?}");
            for (actual_loss, actual) in sharded(&config, ranks, &rows, count.div_ceil(ranks))? {
                assert_close(actual_loss, loss, 1e-5, &what);
                assert_gradients(&actual, &gradients, &what);
            }
        }
    }
    Ok(())
}

#[test]
fn rows_arrive_in_the_order_of_the_global_batch_and_in_their_type() -> Result<()> {
    let gather = |group| {
        let zero = Engine::new(ZeroConfig::stage3(), group)?;
        for rows in [&[9u32][..], &[9, 4], &[9, 4, 7, 1]] {
            let batch = &zero.micro_batches(rows, 2)[0];
            for dtype in [DType::U8, DType::U32, DType::BF16, DType::F64] {
                let all = zero.all_gather(batch, &Tensor::new(batch.rows(), CPU)?.to_dtype(dtype)?)?;
                assert_eq!((all.dtype(), all.to_dtype(DType::U32)?.to_vec1::<u32>()?), (dtype, rows.to_vec()));
            }
            assert!(rows[batch.first()..].starts_with(batch.rows()));
        }
        Ok(())
    };
    Group::threads(3, gather).map(drop)
}

#[test]
fn accumulation_is_refused_with_the_batch_size_that_would_do() {
    for (ranks, advice) in [(1, "1 rank(s) 6 rows"), (2, "2 rank(s) 3 rows")] {
        let message = sharded(&ZeroConfig::stage3(), ranks, &[0, 1, 2, 3, 4, 5], 2).unwrap_err().to_string();
        assert!(message.contains("without gradient accumulation") && message.contains(advice), "{message}");
    }
}

#[test]
fn rows_that_do_not_fit_together_are_refused() {
    let refusal = |own: fn(usize) -> Result<Tensor>| {
        let gather = |group: Group| {
            let zero = Engine::new(ZeroConfig::stage3(), group.clone())?;
            zero.all_gather(&zero.micro_batches(&[0, 1], 1)[0], &own(group.rank())?)
        };
        Group::threads(2, gather).unwrap_err().to_string()
    };
    for (message, words) in [
        (refusal(|rank| Tensor::ones((1, 2 + rank), DType::F32, CPU)), "rank 1 of [3] in f32"),
        (refusal(|_| Tensor::ones((2, 2), DType::F32, CPU)), "each of 1 rows"),
        (refusal(|_| Tensor::ones((), DType::F32, CPU)), "each of 1 rows"),
        (refusal(|_| Tensor::ones(1, DType::I64, CPU)), "not i64"),
    ] {
        assert!(message.contains(words), "{message}");
    }
}
