preset: town
parent: training
steps: 500
scenarios: {count: 16}
ppo: {worlds: 4, minibatches: 2, widths: [32, 32], critic_widths: [8, 8]}
