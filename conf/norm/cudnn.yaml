cudnn: true
