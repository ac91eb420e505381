description: CPU
