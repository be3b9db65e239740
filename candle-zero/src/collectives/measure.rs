//! Times a group's collectives, and checks what they bring.

use std::time::Instant;

use candle_core::{DType, Result, bail};
use candle_zero_kernels as kernels;

use super::{Group, Operation};

const RUNS: usize = 5;

impl Group {
    /// For each collective that training uses, on a buffer of about so many `bytes`: its name, and the bytes a second at
    /// which the slowest rank sends. Every rank must call it.
    #[doc(hidden)]
    pub fn measure_collectives(&self, bytes: usize) -> Result<Vec<(&'static str, f64)>> {
        let (ranks, part) = (self.size, (bytes / 4 / self.size).max(1));
        let (parts, total) =
            (Vec::from_iter((0..ranks).map(|at| at * part..(at + 1) * part)), (ranks * (ranks + 1) / 2) as f32);
        let all = [
            ("all-gather", Operation::AllGather, part, ranks * part),
            ("reduce-scatter", Operation::ReduceScatter, ranks * part, part),
            ("all-to-all", Operation::AllToAll { send: parts.clone(), receive: parts }, ranks * part, ranks * part),
        ];
        let measure = |(name, operation, input, output): (&'static str, Operation, usize, usize)| {
            let (input, output) =
                (kernels::empty(input, DType::F32, &self.device)?, kernels::empty(output, DType::F32, &self.device)?);
            kernels::fill(&input, self.rank as f32 + 1.0).and(kernels::fill(&output, 0.0))?;
            let mut best = f64::INFINITY;
            for _ in 0..RUNS {
                self.sum(&[])?;
                let started = Instant::now();
                self.start(operation.clone(), "a measurement", &input, &output)?.wait()?;
                self.device.synchronize()?;
                best = best.min(self.max(started.elapsed().as_secs_f64())?);
            }
            let is_right = |(sender, own): (usize, &[f32])| {
                own.iter().all(|&value| {
                    value == if operation == Operation::ReduceScatter { total } else { sender as f32 + 1.0 }
                })
            };
            if self.max(f64::from(!output.to_vec1::<f32>()?.chunks(part).enumerate().all(is_right)))? > 0.0 {
                bail!("the {name} has brought wrong values");
            }
            Ok((name, 4.0 * operation.elements_sent(input.elem_count(), self.rank, ranks) as f64 / best))
        };
        all.into_iter().map(measure).collect()
    }
}
