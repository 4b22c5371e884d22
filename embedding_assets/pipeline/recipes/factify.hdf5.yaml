source:
  kind: hdf5
  path: train.h5
  # Ready tensors go to the model as they are; `transform` applies only to encoded images.
  images: {claim_image: claim_image, document_image: document_image}
  texts: {claim: claim, document: document}
