//! Measures DDPG steps per second, without a server. Every device gets the same weights and batches, so the losses
//! should agree.

use std::time::Instant;

use burn::prelude::Backend;
use burn::tensor::backend::AutodiffBackend;
use neural::Cpu;
use neural::ddpg::{Agent, Sizes, Transition};
use neural::device::{DevicePreference, Work};

const WARM_UP: usize = 20;
const SECONDS: f64 = 3.0;

pub struct Benchmark(pub DevicePreference);

impl Work for Benchmark {
    type Output = ();

    fn run<B: AutodiffBackend>(self, device: B::Device, place: String) {
        println!("{place}");
        if self.0 == DevicePreference::Cuda && place != "cuda" {
            return;
        }
        for (state, hidden, batch) in [(10, 64, 128), (256, 1024, 1024)] {
            let (sizes, mut random) = (Sizes { state, action: 5, hidden }, fastrand::Rng::with_seed(1));
            Cpu::seed(&Default::default(), 1);
            let mut agent = Agent::<B>::new(sizes, &sizes.untrained(), 0.99, 4096, &device).expect("the weights fit");
            let mut numbers = |count| (0..count).map(|_| random.f32()).collect::<Vec<_>>();
            let transition = |_| Transition {
                state: numbers(state),
                action: numbers(5),
                reward: numbers(1)[0],
                next: Some(numbers(state)),
            };
            agent.remember(&(0..4096).map(transition).collect::<Vec<_>>());

            let mut burst = || {
                neural::read((0..WARM_UP).filter_map(|_| agent.learn(batch, &mut random)).last().expect("a loss"))[0]
            };
            let loss = burst();
            let (start, mut steps) = (Instant::now(), 0);
            while start.elapsed().as_secs_f64() < SECONDS {
                burst();
                steps += WARM_UP;
            }
            let rate = steps as f64 / start.elapsed().as_secs_f64();
            println!(
                "  {state} inputs, two layers of {hidden}, batch {batch}: {rate:.1} steps/s; loss {loss:.5} at step {WARM_UP}"
            );
        }
    }
}
